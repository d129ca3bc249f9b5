"""Reads the report of a Ginkgo suite, such as critest or e2e.test."""

import json
from pathlib import Path


def summarise(report: Path) -> int:
    """Prints the counts, and returns an exit code. A suite that wrote no report, or passed nothing, has failed."""
    passed = failed = skipped = 0
    results = json.loads(report.read_text())[0] if report.exists() else {}
    for spec in results.get("SpecReports") or []:
        name = " ".join([*(spec["ContainerHierarchyTexts"] or []), spec["LeafNodeText"]])
        if spec["State"] not in ("passed", "skipped", "pending"):
            failed += 1
            print(f"FAIL {name}")
        elif spec["LeafNodeType"] != "It" or "benchmark" in name:
            continue
        elif spec["State"] == "passed":
            passed += 1
        else:
            skipped += 1
            if "Failure" in spec:
                print(f"skipped by the suite: {name}: {spec['Failure']['Message']}")
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 0 if passed and results["SuiteSucceeded"] else 1
