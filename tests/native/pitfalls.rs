//! Each row of `docs/pitfalls.md` names tests that exist.

use std::fs;

#[test]
fn every_pitfall_has_its_test() {
    let page = fs::read_to_string("docs/pitfalls.md").unwrap();
    let rows = Vec::from_iter(page.lines().filter(|line| line.starts_with("| ")).skip(1));
    assert!(!rows.is_empty());
    for row in rows {
        for test in row.trim_end_matches(" |").rsplit("| ").next().unwrap().split(", ") {
            let (file, name) = test.trim_matches('`').split_once(": ").expect(row);
            let source = fs::read_to_string(file).expect(row);
            let is_defined =
                ['(', '<'].iter().any(|next| source.contains(&format!("fn {name}{next}")));
            assert!(is_defined, "{file} has no {name}");
        }
    }
}
