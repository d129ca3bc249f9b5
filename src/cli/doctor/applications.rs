//! Manifests that the running node refuses, rollouts that have failed, and claims whose data is not there.

use coracle_apps::Inventory;

use super::finding::Finding;
use crate::cli::local::apps;
use crate::wiring;

pub async fn examine() -> Vec<Finding> {
    let mut findings = Vec::new();
    // A node that does not run has nothing to say.
    if let Ok(refusals) = apps::refusals().await {
        let mend = "Correct the file, or rename it to *.disabled. What it started before goes on.";
        findings.extend(refusals.iter().map(|refusal| Finding::fault("manifests", refusal, mend)));
        findings.extend(refusals.is_empty().then(|| Finding::ok("manifests", "none is refused")));
    }
    for failure in apps::troubles().await.unwrap_or_default() {
        let mend = "`coracle describe KIND/NAME` says more. Mend the cause, and apply it again.";
        findings.push(Finding::warning("applications", failure, mend));
    }
    for (key, folder) in Inventory::read(&wiring::apps::state_folder()).claims {
        if !folder.is_dir() {
            let detail =
                format!("the folder of {}, {}, is missing, so its pods wait", key.argument(), folder.display());
            findings.push(Finding::fault("claims", detail, "Mount its disk, restore the folder, or delete the claim."));
        }
    }
    findings
}
