//! The prompts of the command line, among which `-` stands for standard input.

use std::io::Read;

use anyhow::{Context, Result, ensure};

/// Far more than any model's context holds.
const MAX_INPUT_BYTES: u64 = 16 << 20;

/// The input goes on the prompt before the `-`, after an empty line. If there is none, it is a prompt itself.
pub fn gather(arguments: &[String], input: impl Read) -> Result<Vec<String>> {
    let mut prompts = arguments.to_vec();
    let Some(at) = prompts.iter().position(|prompt| prompt == "-") else { return Ok(prompts) };
    prompts.remove(at);
    ensure!(!prompts.contains(&"-".into()), "`-` is given twice, but there is one standard input");

    let mut text = String::new();
    let read = input.take(MAX_INPUT_BYTES + 1).read_to_string(&mut text);
    let len = read.context("cannot read standard input")? as u64;
    ensure!(len <= MAX_INPUT_BYTES, "standard input has over {} MiB", MAX_INPUT_BYTES >> 20);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = text.trim_end_matches('\n');
    ensure!(!text.is_empty(), "standard input is empty");
    match at.checked_sub(1) {
        Some(before) => prompts[before].extend(["\n\n", text]),
        None => prompts.insert(0, text.into()),
    }
    Ok(prompts)
}

#[cfg(test)]
mod tests {
    fn gather(arguments: &[&str], input: &[u8]) -> anyhow::Result<Vec<String>> {
        super::gather(&Vec::from_iter(arguments.iter().map(|&text| text.into())), input)
    }

    #[test]
    fn the_input_is_a_prompt_or_the_rest_of_one() {
        let input = "\u{feff}b\r\n c\r\n".as_bytes();
        assert_eq!(gather(&["-", "d"], input).unwrap(), ["b\n c", "d"]);
        assert_eq!(gather(&["a", "-", "d"], input).unwrap(), ["a\n\nb\n c", "d"]);
        assert_eq!(gather(&["a"], input).unwrap(), ["a"]);
    }

    #[test]
    fn an_input_that_cannot_be_a_prompt_is_refused() {
        for (arguments, input, cause) in [
            (&["-", "-"][..], &b"a"[..], "twice"),
            (&["a", "-"], b"\n", "empty"),
            (&["-"], b"\xff\xfea\0", "UTF-8"),
            (&["-"], &vec![b'a'; 17 << 20], "16 MiB"),
        ] {
            let message = format!("{:#}", gather(arguments, input).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
