//! Files with the verdicts of the real implementations, packed into JSON.

use serde_json::Value;

/// Each case of a packed set, with the contents of its file.
pub fn cases(json: &str) -> Vec<(Value, Vec<u8>)> {
    let set: Value = serde_json::from_str(json).unwrap();
    let contents = |case: &Value| match case["text"].as_str() {
        Some(text) => text.into(),
        None => hex(case["hex"].as_str().unwrap()),
    };
    set["cases"].as_array().unwrap().iter().map(|case| (case.clone(), contents(case))).collect()
}

pub fn hex(digits: &str) -> Vec<u8> {
    let digits = digits.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}
