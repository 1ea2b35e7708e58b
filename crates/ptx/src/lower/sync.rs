//! Barriers, fences, and the instructions in which a warp's lanes take part together.

use super::builder::Builder;
use super::operands::both;
use super::statement::{Statement, other_form};
use crate::error::Checked;
use crate::ir::{Barrier, BarrierKind, Exchange, Op, Register, Scope};
use crate::syntax::Operand;
use crate::types::{B32, Type};

impl Builder<'_, '_> {
    /// Makes all the lanes of the warp meet, as the instructions of tensor cores do.
    pub fn sync_warp(&mut self) {
        let zero = self.constant(0, false);
        self.with_all_lanes(Exchange::Sync, zero, zero);
    }

    /// The `value` that another lane has.
    pub fn shuffle(&mut self, value: Register, from: Register) -> Register {
        self.with_all_lanes(Exchange::ShuffleIndex, value, from)
    }

    fn with_all_lanes(&mut self, kind: Exchange, value: Register, lane: Register) -> Register {
        let outputs = [self.temporary(false), self.temporary(false)];
        let inputs = [self.constant(!0, false), value, lane, self.constant(31, false)];
        self.emit(Op::Exchange(kind), &outputs, &inputs);
        outputs[0]
    }
}

impl Statement<'_> {
    /// Takes the scope, which is the device's unless another is given.
    pub fn scope(&self) -> Scope {
        match self.one_of(&["cta", "cluster", "gl", "gpu", "sys"]) {
            Some("cta") => Scope::Block,
            _ => Scope::Device,
        }
    }
}

/// One kernel ends here before the next starts, so letting the next one start does nothing.
pub fn grid_dependency(b: &mut Builder, s: &Statement) -> Checked {
    match s.one_of(&["wait", "launch_dependents"]) {
        Some("wait") => b.emit(Op::WaitForGrids, &[], &[]),
        Some(_) => {}
        None => return other_form(),
    }
    Ok(())
}

pub fn fence(b: &mut Builder, s: &Statement) -> Checked {
    s.one_of(&["sc", "acq_rel", "acquire", "release"]);
    s.operands::<0>().map(|_| b.emit(Op::Fence(s.scope()), &[], &[]))
}

pub fn barrier(b: &mut Builder, s: &Statement) -> Checked {
    if s.has("warp") {
        return exchange(b, s);
    }
    s.has("cta");
    let is_aligned = s.has("aligned") || s.opcode == "bar";
    let kind = match (s.one_of(&["sync", "arrive", "red"]), s.one_of(&["popc", "and", "or"])) {
        (Some("sync"), None) => BarrierKind::Sync,
        (Some("arrive"), None) => BarrierKind::Arrive,
        (Some("red"), Some("popc")) => BarrierKind::Count,
        (Some("red"), Some("and")) => BarrierKind::All,
        (Some("red"), Some("or")) => BarrierKind::Any,
        _ => return other_form(),
    };
    let zero = b.constant(0, false);
    let (output, middle, predicate) = match (kind, &s.operands[..]) {
        (BarrierKind::Sync | BarrierKind::Arrive, all) => (b.temporary(false), all, zero),
        (_, [output, middle @ .., predicate]) => {
            let result =
                if kind == BarrierKind::Count { Type::Unsigned(32) } else { Type::Predicate };
            s.of_type(|of| of == result)?;
            (b.output(output, result, false)?, middle, b.input(predicate, Type::Predicate)?)
        }
        _ => return s.miscounted(),
    };
    let (number, count) = match middle {
        [number] if kind != BarrierKind::Arrive => (b.input(number, B32)?, zero),
        [number, count] => (b.input(number, B32)?, b.input(count, B32)?),
        _ => return s.miscounted(),
    };
    b.emit(Op::Barrier(Barrier { kind, is_aligned }), &[output], &[number, count, predicate]);
    Ok(())
}

pub fn exchange(b: &mut Builder, s: &Statement) -> Checked {
    // The forms without `.sync` went with the GPUs whose lanes could not part.
    if s.has("sync") == (s.opcode == "activemask") {
        return other_form();
    }
    let of = s.take(Type::named).unwrap_or(B32);
    let (is_word, is_signed) = (of.is_integer() && of.bits() == 32, of.is_signed());
    let modes = [
        "up", "down", "bfly", "idx", "all", "any", "uni", "ballot", "add", "and", "or", "xor",
        "min", "max",
    ];
    let kind = match (s.opcode, s.one_of(&modes)) {
        ("bar", None) => Exchange::Sync,
        ("vote", Some("all")) if of == Type::Predicate => Exchange::VoteAll,
        ("vote", Some("any")) if of == Type::Predicate => Exchange::VoteAny,
        ("vote", Some("uni")) if of == Type::Predicate => Exchange::VoteUniform,
        ("match", Some("any")) if of.bits() >= 32 => Exchange::MatchAny,
        ("match", Some("all")) if of.bits() >= 32 => Exchange::MatchAll,
        _ if !is_word => return other_form(),
        ("activemask", None) => Exchange::ActiveMask,
        ("shfl", Some("up")) => Exchange::ShuffleUp,
        ("shfl", Some("down")) => Exchange::ShuffleDown,
        ("shfl", Some("bfly")) => Exchange::ShuffleButterfly,
        ("shfl", Some("idx")) => Exchange::ShuffleIndex,
        ("vote", Some("ballot")) => Exchange::Ballot,
        ("redux", Some("add")) => Exchange::Sum,
        ("redux", Some("and")) => Exchange::And,
        ("redux", Some("or")) => Exchange::Or,
        ("redux", Some("xor")) => Exchange::Xor,
        ("redux", Some("min")) => Exchange::Min { is_signed },
        ("redux", Some("max")) => Exchange::Max { is_signed },
        _ => return other_form(),
    };
    let (zero, discarded) = (b.constant(0, false), Operand::Name("_", 0));
    let (output, inputs) = match (s.opcode, &s.operands[..]) {
        ("bar", [members]) => (&discarded, [b.input(members, B32)?, zero, zero, zero]),
        ("activemask", [output]) => (output, [b.constant(!0, false), zero, zero, zero]),
        ("shfl", [output, x, lane, clamp, members]) => (
            output,
            [b.input(members, B32)?, b.input(x, B32)?, b.input(lane, B32)?, b.input(clamp, B32)?],
        ),
        ("vote" | "match" | "redux", [output, x, members]) => {
            let input_type = if s.opcode == "vote" { Type::Predicate } else { of };
            (output, [b.input(members, B32)?, b.input(x, input_type)?, zero, zero])
        }
        _ => return s.miscounted(),
    };
    let ([value, predicate], result_type) =
        (both(output), if of == Type::Predicate { of } else { B32 });
    let outputs =
        [b.output(&value, result_type, false)?, b.output(&predicate, Type::Predicate, false)?];
    b.emit(Op::Exchange(kind), &outputs, &inputs);
    Ok(())
}
