use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::*;

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let want = vec![json!({"mode": 420, "flag": true, "text": "a\nb\n"})];
    for text in [
        "mode: 0644\nflag: yes\ntext: |\n  a\n  b\n",
        "mode: 0644\r\nflag: on\r\ntext: |\r\n  a\r\n  b\r\n",
        "\u{feff}# note\n---\nmode: 420 # note\nflag: true\ntext: \"a\\nb\\n\"\n---\n# nothing\n",
        "{\n\t\"mode\": 420,\n\t\"flag\": true,\n\t\"text\": \"a\\nb\\n\"\n}",
        "<<: &base {mode: 0644, flag: true}\ntext: \"a\\nb\\n\"",
    ] {
        assert_eq!(documents(text.as_bytes()).unwrap(), want, "{text:?}");
    }
}

#[test]
fn a_fault_names_its_line() {
    for (text, fault) in [
        (&b"a: 1\nb: 2\n c: 3\n"[..], "line 3"),
        (b"a: 1\n# caf\xe9\n", "line 2 is not UTF-8"),
        (b"{\n  // why\n  \"a\": 1\n}", "line 2 has a comment"),
        (b"/* why */ {\"a\": 1}", "line 1 has a comment"),
        (b"{\"a\": 1} // why", "line 1 has a comment"),
    ] {
        let said = documents(text).unwrap_err().to_string();
        assert!(said.contains(fault), "{said}");
    }
    assert!(parse_json(b"{\n// why\n}").unwrap_err().to_string().contains("line 2 has a comment"));
    assert_eq!(documents(br#"{"a": "//", "b": /etc}"#).unwrap(), [json!({"a": "//", "b": "/etc"})]);
}

#[test]
fn input_past_a_limit_is_refused() {
    let mut bomb = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        bomb += &format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 8].join(", "));
    }
    for (text, limit) in [
        (bomb, "limit of 250000 nodes"),
        ("[".repeat(65) + &"]".repeat(65), "limit of 64 levels"),
        ("#".repeat(SIZE_LIMIT + 1), "limit of 10 MiB"),
        ("- &a 1\n".to_owned() + &"- *a\n".repeat(50_001), "limit of 50000 aliases"),
        (format!("- &a {}\n", "x".repeat(1 << 20)) + &"- *a\n".repeat(40_000), "limit of 20 MiB of text"),
        ("- <<: {}\n".repeat(10_001), "limit of 10000 merge keys"),
        ("---\n1\n".repeat(1025), "limit of 1024 documents"),
    ] {
        let fault = documents(text.as_bytes()).unwrap_err().to_string();
        assert!(fault.contains(limit), "{limit}: {fault}");
    }
}

#[test]
fn utf_16_reads_like_utf_8() {
    let bytes: Vec<u8> = "\u{feff}a: é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(documents(&bytes).unwrap(), [json!({"a": "é"})]);
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Sample {
    text: String,
    flag: bool,
    count: u32,
    list: Vec<String>,
    map: BTreeMap<String, String>,
    inner: Option<Box<Sample>>,
    items: Vec<Sample>,
}

fn sample(text: &str, dialect: Dialect) -> Result<Sample, FieldError> {
    Ok(parse(text.as_bytes()).unwrap().remove(0).decode(dialect)?.value)
}

const DIALECTS: [Dialect; 4] = [Dialect::Kubernetes, Dialect::GoYaml, Dialect::GoJson, Dialect::YamlAsJson];

#[test]
fn a_null_is_the_default_everywhere() {
    let want = Sample {
        list: vec![String::new()],
        map: [("a".into(), String::new())].into(),
        items: vec![Sample::default()],
        ..Sample::default()
    };
    for dialect in DIALECTS {
        let text = "text:\nflag:\ncount: ~\ninner: null\nlist: [null]\nmap: {a: }\nitems:\n-\n";
        assert_eq!(sample(text, dialect).unwrap(), want, "{dialect:?}");
    }
}

#[test]
fn a_scalar_becomes_text_only_where_go_allows_it() {
    for written in ["0123", "1.10", "1e3", "0x1F", "yes", "12345678901234567890123", "2024-01-02"] {
        let text = format!("\u{feff}# é\r\nlist: [&a {written}]\r\ntext: *a\r\n");
        assert_eq!(sample(&text, Dialect::GoYaml).unwrap().text, written);
    }
    assert_eq!(sample("text: 1.10", Dialect::YamlAsJson).unwrap().text, "1.1");
    assert_eq!(sample("text: 2024-01-02", Dialect::Kubernetes).unwrap().text, "2024-01-02");
    let fault = sample("items: [{map: {a: 80}}]", Dialect::Kubernetes).unwrap_err();
    assert_eq!(fault.to_string(), "items[0].map.a: expected text, found 80; put it in quotes");
    assert_eq!(sample("count: 1e3", Dialect::Kubernetes).unwrap().count, 1000);
}

#[test]
fn a_repeated_key_counts_as_in_go_and_is_named() {
    let text = "text: a\nmap: {a: x}\ntext: b\nmap: {b: z}\n";
    for (dialect, keys) in DIALECTS.into_iter().zip([1, 2, 2, 1]) {
        let found = sample(text, dialect).unwrap();
        assert_eq!((&*found.text, found.map.len()), ("b", keys), "{dialect:?}");
    }
    let document = parse(b"items:\n- text: a\n  text: b\n").unwrap().remove(0);
    assert_eq!((document.repeated_keys(), document.line_of("items[0].text")), (vec!["items[0].text".into()], 3));
    assert!(parse(b"<<: {text: a}\ntext: b\n").unwrap()[0].repeated_keys().is_empty());
}

#[test]
fn only_gos_json_reads_a_key_in_any_case() {
    let json = || parse_json(br#"{"TEXT": "a", "Text": null, "map": {"A": "b"}, "odd": null}"#).unwrap();
    let found = json().decode::<Sample>(Dialect::GoJson).unwrap();
    assert_eq!((&*found.value.text, &*found.value.map["A"], found.unknown), ("a", "b", vec!["odd".into()]));
    assert_eq!(json().decode::<Sample>(Dialect::Kubernetes).unwrap().unknown, ["TEXT", "Text", "odd"]);
}

#[test]
fn any_json_reads_as_serde_json_reads_it() {
    fn any(random: &mut fastrand::Rng, depth: u8) -> Value {
        let word = |random: &mut fastrand::Rng| ["", "a", "y", "é", "0644", "//", "a\nb", "<<"][random.usize(..8)];
        match random.u8(..if depth == 0 { 4 } else { 6 }) {
            0 => Value::Null,
            1 => random.bool().into(),
            2 => random.i64(..).into(),
            3 => word(random).into(),
            4 => (0..random.u8(..4)).map(|_| any(random, depth - 1)).collect(),
            _ => (0..random.u8(..4)).map(|_| (word(random), any(random, depth - 1))).collect(),
        }
    }
    for seed in 0..300 {
        let value = json!({"top": any(&mut fastrand::Rng::with_seed(seed), 4)});
        let text = format!("{value:#}");
        assert_eq!(parse_json(text.as_bytes()).unwrap().into_value(), value, "seed {seed}");
        assert_eq!(documents(text.as_bytes()).unwrap(), [value], "seed {seed}");
    }
}
