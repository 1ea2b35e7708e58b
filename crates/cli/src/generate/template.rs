//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};

const NAME: &str = "chat template";
/// The most instructions that a template may run. Real ones need a few hundred.
const FUEL: u64 = 1_000_000;

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        // Templates call Python's methods of strings and dictionaries.
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_filter("tojson", tojson);
        // In Python, text and dictionaries are sequences, and `None` cannot be iterated.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            use ValueKind::{Map, Seq, String, Undefined};
            matches!(value.kind(), Map | Seq | String | Undefined)
        });
        special_tokens.into_iter().for_each(|(name, token)| jinja.add_global(name, token));
        // Python's Jinja reads every kind of line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        jinja.add_template_owned(NAME, without_generation_tags(&source))?;
        Ok(Self(jinja))
    }

    /// A conversation of one message from a user, up to where the reply starts.
    pub fn render(&self, prompt: &str) -> Result<String> {
        let messages = vec![context! { role => "user", content => prompt }];
        let none = || Value::from(());
        let variables = context! { messages, add_generation_prompt => true, tools => none(), documents => none() };
        let text = self
            .0
            .get_template(NAME)?
            .render(variables)
            .context("cannot apply the chat template")?;
        ensure!(!text.is_empty() || prompt.is_empty(), "the chat template gives no text");
        Ok(text)
    }
}

/// `{% generation %}` marks the assistant's text for training, and renders its body as it is.
fn without_generation_tags(source: &str) -> String {
    let plain = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim().trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "with", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    };
    Vec::from_iter(source.split("{%").map(plain)).join("{%")
}

/// Jinja's filter escapes the characters that are special in HTML, and that of transformers does not.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("`tojson` does not support `ensure_ascii`".into()));
    }
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let unescape = |part: &str| {
        let one = |text: String, c| text.replace(&format!("\\u{:04x}", c as u32), &String::from(c));
        "<>&'".chars().fold(part.to_owned(), one)
    };
    // What follows an escaped backslash is plain text.
    Ok(Vec::from_iter(json.split(r"\\").map(unescape)).join(r"\\"))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| failure(format!("{format:?} is not a format of dates")))?;
    Ok(text)
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, prompt: &str) -> Result<String> {
        Template::new(source, [("bos_token".into(), "<s>".into())].into())?.render(prompt)
    }

    #[test]
    fn renders_as_transformers_does() {
        let blocks = "{{ bos_token }}\r\n  {% for m in messages %}\r\n{{ m.role }}: \
            {{ m['content'] }}\r\n  {% break %}{% endfor %}\r\n\
            {% if add_generation_prompt and tools is none %}bot:{% endif %}\r\n";
        for (source, expected) in [
            (blocks, "<s>\nuser:  <a> {{ \"b\" }}\nbot:"),
            ("{{ messages[-1].content.strip().split(' ')[0].upper() }}", "<A>"),
            ("{{ messages[0].content | trim | tojson }}", r#""<a> {{ \"b\" }}""#),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": " <a> {{ \"b\" }}"}]"#),
            (
                r#"{{ {'z': "é&'\\u003c", 'a': [1]} | tojson(indent=1, ensure_ascii=false) }}"#,
                "{\n \"z\": \"é&'\\\\u003c\",\n \"a\": [\n  1\n ]\n}",
            ),
            (
                "{% if tools is iterable and tools|length > 0 %}some{% else %}none{% endif %}",
                "none",
            ),
            (
                "{% for it in ['a', {}, [], lost, none, 1] %}\
                {{ (it is sequence)|int }}{{ (it is iterable)|int }} {% endfor %}",
                "11 11 11 11 00 00 ",
            ),
            ("a {%- generation %} generation {%endgeneration-%} b", "a generation b"),
            ("{{ strftime_now('%Y') | int > 2024 and 'now' }}{{ eos_token }}", "now"),
        ] {
            assert_eq!(render(source, " <a> {{ \"b\" }}").unwrap(), expected);
        }
    }

    #[test]
    fn names_what_goes_wrong() {
        let endless =
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        for (source, cause) in [
            ("{{ raise_exception('a system message is needed') }}", "a system message is needed"),
            ("{{ strftime_now('%Q') }}", "%Q"),
            ("{% invent %}", "invent"),
            ("{{ 1 | tojson(sort_keys=true) }}", "sort_keys"),
            ("{{ 1 | tojson(ensure_ascii=true) }}", "ensure_ascii"),
            ("", "no text"),
            (endless, "fuel"),
        ] {
            let message = format!("{:#}", render(source, "a").unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
