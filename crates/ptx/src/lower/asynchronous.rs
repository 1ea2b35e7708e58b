//! `cp.async` and `mbarrier`.
//!
//! A copy moves its bytes at once. Its store is marked, so that the check for races can tell whether anybody
//! uses them before the wait. An `mbarrier` is a word that atomics update, as [`Update::Arrive`] describes.

use super::builder::Builder;
use super::memory::locate;
use super::statement::{Statement, other_form};
use crate::error::{Checked, malformed};
use crate::ir::{Access, Copies, Op, Ordering, Pure, Register, Relation, Scope, Update};
use crate::syntax::Operand;
use crate::types::{B32, B64, Space, Type};

pub fn copy(b: &mut Builder, s: &Statement) -> Checked {
    if !s.has("async") {
        return other_form();
    }
    let copies = match (
        s.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"]),
        &s.operands[..],
    ) {
        (None, _) => return start_copy(b, s),
        (Some("commit_group"), []) => Copies::Commit,
        (Some("wait_group"), [Operand::Number(latest)]) => {
            Copies::Wait(latest.bits_as(B32)? as u32)
        }
        (Some("wait_all"), []) => Copies::WaitForAll,
        (Some("mbarrier"), [address]) if s.has("arrive") && s.has("b64") => {
            // Without `noinc` the instruction adds an arrival to those that are pending, and then makes it.
            b.emit(Op::Copies(Copies::WaitForAll), &[], &[]);
            let count = b.constant(s.has("noinc").into(), false);
            return arrive(b, s, address, count, false).map(drop);
        }
        _ => return s.miscounted(),
    };
    b.emit(Op::Copies(copies), &[], &[]);
    Ok(())
}

fn start_copy(b: &mut Builder, s: &Statement) -> Checked {
    s.has("cg");
    s.take_hints();
    let (to_space, from_space) = (s.take(Space::named), s.take(Space::named));
    let [to, from, Operand::Number(bytes), rest @ ..] = s.without_policy() else {
        return s.miscounted();
    };
    let (Some(Space::Shared), Some(Space::Global)) = (to_space, from_space) else {
        return other_form();
    };
    let bytes @ (4 | 8 | 16) = bytes.bits_as(B32)? else {
        return malformed("an asynchronous copy has 4, 8 or 16 bytes");
    };
    let (source, load) = locate(b, Access { space: from_space, ..Access::generic(4) }, from, B32)?;
    let store = Access { space: to_space, is_async: true, ..Access::generic(4) };
    let (target, store) = locate(b, store, to, B32)?;
    let words: Vec<_> = (0..bytes / 4).map(|_| b.temporary(false)).collect();
    match rest {
        [] => b.emit(Op::Load(load), &words, &[source]),
        // This is the count of bytes to read, or else a predicate that says to read none.
        [limit] => {
            let count = match b.input(limit, B32) {
                Ok(count) => count,
                Err(_) => {
                    let [none, all] = [0, bytes].map(|count| b.constant(count, false));
                    let inputs = [none, all, b.input(limit, Type::Predicate)?];
                    b.apply(Pure::Select, &inputs)
                }
            };
            b.emit(Op::LoadPrefix(load), &words, &[source, count]);
        }
        _ => return s.miscounted(),
    }
    b.emit(Op::Store(store), &[], &[&[target], &words[..]].concat());
    Ok(())
}

fn object(
    b: &mut Builder,
    s: &Statement,
    at: &Operand,
    ordering: Ordering,
) -> Checked<(Register, Access)> {
    locate(b, Access { scope: Scope::Block, ..s.access(ordering) }, at, B64)
}

/// Gives the object as it was, which serves as the token of its phase.
fn arrive(
    b: &mut Builder,
    s: &Statement,
    at: &Operand,
    count: Register,
    drops: bool,
) -> Checked<Register> {
    let (base, access) = object(b, s, at, Ordering::Release)?;
    Ok(b.value(Op::Atomic(access, Update::Arrive { drops }), true, &[base, count, count]))
}

pub fn mbarrier(b: &mut Builder, s: &Statement) -> Checked {
    s.of_type(|of| of == B64)?;
    let names =
        ["init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count"];
    match (s.one_of(&names), &s.operands[..]) {
        (Some(name @ ("init" | "inval")), [at, count @ ..]) => {
            let count = match (name, count) {
                ("init", [count]) => b.input(count, B32)?,
                ("inval", []) => b.constant(0, false),
                _ => return s.miscounted(),
            };
            let (word, (base, access)) =
                (b.join([count; 2], 32), object(b, s, at, Ordering::Weak)?);
            b.emit(Op::Store(access), &[], &[base, word]);
            Ok(())
        }
        (Some(name @ ("arrive" | "arrive_drop")), [token, at, count @ ..]) if count.len() < 2 => {
            s.has("noComplete");
            let one = b.constant(1, false);
            let count = count.first().map_or(Ok(one), |count| b.input(count, B32))?;
            let old = arrive(b, s, at, count, name == "arrive_drop")?;
            b.assign(token, B64, old)
        }
        (Some("test_wait" | "try_wait"), [output, at, phase, ..]) => {
            let phase = match s.has("parity") {
                true => b.input(phase, B32).map(|parity| b.part(parity, 0, 1))?,
                false => b.input(phase, B64).map(|token| b.part(token, 63, 1))?,
            };
            let (base, access) = object(b, s, at, Ordering::Acquire)?;
            let word = b.value(Op::Load(access), true, &[base]);
            let inputs = [b.part(word, 63, 1), phase];
            let is_over = b.apply(Pure::Compare(Relation::UNEQUAL, B32), &inputs);
            b.assign(output, Type::Predicate, is_over)
        }
        (Some("pending_count"), [_, _]) => {
            b.lower(s, Pure::Part { shift: 0, bits: 32 }, B32, &[B64])
        }
        _ => other_form(),
    }
}
