//! Joins texts of PTX that were compiled separately, as a device linker does.
//!
//! A text is a list of declarations. Of those that share an external name, one is kept: the definition, or the
//! first of several weak ones. A private name that another text also has gets a suffix. Source files are
//! numbered anew.

use std::collections::{HashMap, HashSet};

use crate::error::Checked;
use crate::module::demangle;
use crate::syntax::{Cursor, Position, Token};

/// Why texts cannot be linked. A text is named by its place in the list.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// A text is not PTX.
    #[error("PTX line {line}: {reason}")]
    Malformed {
        /// The text.
        text: usize,
        /// The line.
        line: u32,
        /// What is wrong there.
        reason: String,
    },
    /// Two texts define a name, and neither definition is weak.
    #[error("multiple definitions of `{name}`")]
    Duplicate {
        /// The two texts.
        texts: [usize; 2],
        /// The name, as the source has it.
        name: String,
    },
    /// A kernel or a variable needs a name that no text defines.
    #[error("undefined reference to `{name}`")]
    Undefined {
        /// The text that refers to it.
        text: usize,
        /// The name, as the source has it.
        name: String,
    },
}

/// Of two declarations of an external name, the greater wins.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Linkage {
    Private,
    Declared,
    Weak,
    Strong,
}

/// A statement at the top level of a text.
struct Item<'a> {
    /// The place of its text in the list.
    owner: usize,
    source: &'a str,
    directive: &'a str,
    /// The function or variable that it declares, or the labels of a section.
    names: Vec<&'a str>,
    linkage: Linkage,
}

/// Makes one module of `texts`.
pub fn link(texts: &[&str]) -> Result<String, LinkError> {
    let mut items = Vec::new();
    for (owner, text) in texts.iter().enumerate() {
        let mut cursor = Cursor::new(text, Position::default());
        while cursor.peek() != Token::End {
            items.push(read(text, owner, &mut cursor).map_err(|refusal| LinkError::Malformed {
                text: owner,
                line: cursor.position().line(),
                reason: refusal.reason,
            })?);
        }
    }
    let private = private_names(&items);
    let external = external_names(&items, &private)?;
    check_references(&items, &private, &external)?;

    let newest = |directive, default| {
        let all = items.iter().filter(|item| item.directive == directive);
        all.map(|item| item.source).max_by_key(|source| numbers(source)).unwrap_or(default)
    };
    let mut linked = [newest("version", ".version 7.0"), newest("target", ".target sm_80")]
        .map(|line| line.trim_end().to_owned() + "\n")
        .concat();
    linked += ".address_size 64\n";
    let mut files = HashMap::new();
    for (place, item) in items.iter().enumerate() {
        let is_kept = match item.linkage {
            Linkage::Private => !matches!(item.directive, "version" | "target" | "address_size"),
            _ => external.get(item.names[0]) == Some(&place),
        };
        if is_kept {
            write(item, &private, &mut files, &mut linked);
        }
    }
    Ok(linked)
}

fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).take(16).filter_map(|one| one.parse().ok()).collect()
}

/// Where `word`, which is a part of `text`, starts.
fn offset(text: &str, word: &str) -> usize {
    word.as_ptr().addr() - text.as_ptr().addr()
}

fn read<'a>(text: &'a str, owner: usize, cursor: &mut Cursor<'a>) -> Checked<Item<'a>> {
    let start_of_next = |cursor: &Cursor| match cursor.peek() {
        Token::Dotted(word) => Ok(offset(text, word) - 1),
        Token::End => Ok(text.len()),
        _ => cursor.expected("a directive"),
    };
    let start = start_of_next(cursor)?;
    let (mut linkage, mut names) = (Linkage::Private, Vec::new());
    let directive = loop {
        linkage = match cursor.dotted() {
            Some("visible") => Linkage::Strong,
            Some("weak" | "common") => Linkage::Weak,
            Some("extern") => Linkage::Declared,
            Some(directive) => break directive,
            None => return cursor.expected("a directive"),
        };
    };
    match directive {
        "version" | "target" | "address_size" | "file" => {
            // These have no semicolon, and end with their line.
            let line = cursor.position().line();
            while !matches!(cursor.peek(), Token::Dotted(_) | Token::End)
                && cursor.position().line() == line
            {
                cursor.next();
            }
        }
        "section" => {
            let mut inside = cursor.clone();
            cursor.skip_past('}')?;
            while !matches!(inside.peek(), Token::Symbol('}') | Token::End) {
                if let (Token::Name(label), Token::Symbol(':')) = (inside.next(), inside.peek()) {
                    names.push(label);
                }
            }
        }
        "pragma" | "alias" => cursor.skip_past(';')?,
        "entry" | "func" => {
            names.push(declared_name(cursor)?);
            if !skip_function(cursor)? {
                linkage = Linkage::Declared;
            }
        }
        _ => {
            names.push(declared_name(cursor)?);
            cursor.skip_past(';')?;
            // Each text has a name of its own for the dynamic shared memory.
            if directive == "shared" && linkage == Linkage::Declared {
                linkage = Linkage::Private;
            }
        }
    }
    if names.is_empty() || directive == "section" {
        linkage = Linkage::Private;
    }
    Ok(Item { owner, source: &text[start..start_of_next(cursor)?], directive, names, linkage })
}

/// Takes the first name outside parentheses, and all before it.
fn declared_name<'a>(cursor: &mut Cursor<'a>) -> Checked<&'a str> {
    let mut depth = 0usize;
    loop {
        match cursor.next() {
            Token::Name(name) if depth == 0 => return Ok(name),
            Token::Symbol('(') => depth += 1,
            Token::Symbol(')') => depth = depth.saturating_sub(1),
            Token::Symbol(';' | '{') | Token::End => return cursor.expected("a name"),
            _ => {}
        }
    }
}

/// Takes the rest of a function, and says whether it had a body.
fn skip_function(cursor: &mut Cursor) -> Checked<bool> {
    loop {
        match cursor.peek() {
            Token::Symbol('{') => return cursor.skip_past('}').map(|()| true),
            Token::Symbol(';') | Token::End => return cursor.expect(';').map(|()| false),
            Token::Dotted("pragma") => cursor.skip_past(';')?,
            _ => _ = cursor.next(),
        }
    }
}

/// For each text and private name: the place of the item that defines it, and whether it needs a suffix.
type PrivateNames<'a> = HashMap<(usize, &'a str), (usize, bool)>;

fn private_names<'a>(items: &[Item<'a>]) -> PrivateNames<'a> {
    let mut owners = HashMap::<&str, HashSet<usize>>::new();
    for item in items {
        item.names.iter().for_each(|name| _ = owners.entry(name).or_default().insert(item.owner));
    }
    let mut private = HashMap::new();
    for (place, item) in items.iter().enumerate().filter(|(_, one)| one.linkage == Linkage::Private)
    {
        for &name in &item.names {
            private.insert((item.owner, name), (place, owners[name].len() > 1));
        }
    }
    private
}

/// For each external name, the place of the item that is kept.
fn external_names<'a>(
    items: &[Item<'a>],
    private: &PrivateNames,
) -> Result<HashMap<&'a str, usize>, LinkError> {
    let mut external = HashMap::new();
    for (place, item) in items.iter().enumerate() {
        if item.linkage == Linkage::Private || private.contains_key(&(item.owner, item.names[0])) {
            continue;
        }
        let kept = external.entry(item.names[0]).or_insert(place);
        let earlier = &items[*kept];
        if *kept != place && [earlier.linkage, item.linkage] == [Linkage::Strong; 2] {
            let (texts, name) = ([earlier.owner, item.owner], demangle(item.names[0]));
            return Err(LinkError::Duplicate { texts, name });
        }
        if item.linkage > earlier.linkage {
            *kept = place;
        }
    }
    Ok(external)
}

/// Whether CUDA itself defines this function.
fn is_built_in(name: &str) -> bool {
    matches!(name, "vprintf" | "malloc" | "free")
        || name.starts_with("__")
        || name.starts_with("cuda")
}

/// Follows references from the kernels and the variables. A function that nothing needs may refer to anything.
fn check_references(
    items: &[Item],
    private: &PrivateNames,
    external: &HashMap<&str, usize>,
) -> Result<(), LinkError> {
    let is_root = |&place: &usize| {
        let Item { directive, linkage, .. } = items[place];
        matches!(directive, "entry" | "global" | "const") && linkage != Linkage::Declared
    };
    let mut to_visit: Vec<usize> = (0..items.len()).filter(is_root).collect();
    let mut seen: HashSet<usize> = to_visit.iter().copied().collect();
    let aliases = items.iter().filter(|item| item.directive == "alias");
    let aliases: HashSet<&str> = aliases.filter_map(|item| names(item).next()).collect();
    while let Some(place) = to_visit.pop() {
        let text = items[place].owner;
        for name in names(&items[place]) {
            let own = private.get(&(text, name)).map(|(place, _)| place);
            let Some(&needed) = own.or_else(|| external.get(name)) else { continue };
            if items[needed].linkage != Linkage::Declared {
                to_visit.extend(seen.insert(needed).then_some(needed));
            } else if !is_built_in(name) && !aliases.contains(name) {
                return Err(LinkError::Undefined { text, name: demangle(name) });
            }
        }
    }
    Ok(())
}

/// The names in an item, apart from those of instructions that have a type or a modifier.
fn names<'a>(item: &Item<'a>) -> impl Iterator<Item = &'a str> {
    let mut cursor = Cursor::new(item.source, Position::default());
    std::iter::from_fn(move || {
        loop {
            match cursor.next() {
                Token::End => return None,
                Token::Name(name) if !is_instruction(name, &cursor) => return Some(name),
                _ => {}
            }
        }
    })
}

/// Whether a dotted word follows `name` with nothing between, as in `add.f32`.
fn is_instruction(name: &str, after: &Cursor) -> bool {
    let end = name.as_ptr().addr() + name.len();
    matches!(after.peek(), Token::Dotted(word) if word.as_ptr().addr() == end + 1)
}

/// Appends an item with its private names and its file numbers replaced.
fn write<'a>(
    item: &Item<'a>,
    private: &PrivateNames,
    files: &mut HashMap<(usize, &'a str), usize>,
    linked: &mut String,
) {
    let Item { owner, source, .. } = *item;
    let mut cursor = Cursor::new(source, Position::default());
    let mut copied = 0;
    loop {
        let (old, new) = match (cursor.next(), cursor.peek()) {
            (Token::End, _) => break,
            (Token::Dotted("loc" | "file") | Token::Name("inlined_at"), Token::Number(file)) => {
                let next = files.len() + 1;
                (file, files.entry((owner, file)).or_insert(next).to_string())
            }
            (Token::Name(name), _)
                if matches!(private.get(&(owner, name)), Some((_, true)))
                    && !is_instruction(name, &cursor) =>
            {
                (name, format!("{name}$text{owner}"))
            }
            _ => continue,
        };
        linked.extend([&source[copied..offset(source, old)], &new]);
        copied = offset(source, old) + old.len();
    }
    linked.extend([&source[copied..], "\n"]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Module;

    fn linked(bodies: &[&str]) -> Result<String, LinkError> {
        let heading = |minor| format!(".version 8.{minor}\n.target sm_80\n.address_size 64\n");
        let texts: Vec<_> = bodies.iter().zip(0..).map(|(body, n)| heading(n) + body).collect();
        link(&texts.iter().map(String::as_str).collect::<Vec<_>>())
    }

    const CALLER: &str = ".extern .func f();\n.visible .entry k() { call.uni f, (); ret; }";

    #[test]
    fn a_declaration_finds_its_definition_in_any_order() {
        let callee = ".visible .func f() { ret; }";
        for texts in [[CALLER, callee], [callee, CALLER]] {
            let text = linked(&texts).unwrap();
            assert!(text.starts_with(".version 8.1\n") && !text.contains(".extern"), "{text}");
            std::sync::Arc::new(Module::parse(text).unwrap()).kernel("k").unwrap();
        }
    }

    #[test]
    fn a_strong_definition_replaces_weak_ones() {
        let texts = [".weak .global .u32 v = 1;", ".visible .global .u32 v = 2;"];
        let text = linked(&[texts[0], texts[1], texts[0]]).unwrap();
        assert!(text.contains("v = 2") && !text.contains("v = 1"), "{text}");
        assert_eq!(linked(&[texts[0], texts[0]]).unwrap().matches("v = 1").count(), 1);
    }

    #[test]
    fn private_names_stay_apart() {
        let one = ".global .u32 add = 1;\n.func g();\n.func g() { add.u64 %a, add, 1; ret; }";
        let text = linked(&[one, one, ".global .u32 alone;"]).unwrap();
        assert!(text.contains("g$text1() { add.u64 %a, add$text1, 1;"), "{text}");
        let module = Module::parse(text).unwrap();
        let names: Vec<_> = module.variables().map(|variable| variable.name).collect();
        assert_eq!(names, ["add$text0", "add$text1", "alone"]);
    }

    #[test]
    fn lines_keep_their_files() {
        let one = |name| {
            format!(
                ".func {name}() {{\n.loc 1 5 0, function_name $s, inlined_at 2 7 0\nret; }}\n\
                 .file 1 \"{name}.h\"\n.file 2 \"{name}.cu\"\n.section .debug_str {{ $s: .b8 0 }}"
            )
        };
        let text = linked(&[&one("a"), &one("b")]).unwrap();
        for part in [".loc 3 5 0, function_name $s$text1, inlined_at 4 7 0", ".file 4 \"b.cu\""] {
            assert!(text.contains(part), "{text}");
        }
    }

    #[test]
    fn mistakes_name_their_texts() {
        assert_eq!(linked(&["", CALLER]), Err(LinkError::Undefined { text: 1, name: "f".into() }));
        let twice = ".visible .func _Z1gv() { ret; }";
        let duplicate = LinkError::Duplicate { texts: [0, 2], name: "g".into() };
        assert_eq!(linked(&[twice, "", twice]), Err(duplicate));
        for end in 1..CALLER.len() {
            let result = linked(&[&CALLER[..end]]);
            let is_whole = CALLER[..end].trim_end().ends_with("f();");
            assert_eq!(result.is_ok(), is_whole, "{end}: {result:?}");
        }
    }

    #[test]
    fn a_function_that_nothing_needs_may_lack_its_callee() {
        let unused = CALLER.replace(".entry", ".func");
        assert!(linked(&[&unused]).is_ok());
    }
}
