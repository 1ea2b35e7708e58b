//! An instruction as it was written, and the choice of the code that lowers it.

use std::cell::RefCell;

use super::builder::Builder;
use super::{asynchronous, atomic, bits, call, compare, convert, integer};
use super::{matrix, memory, mma, real, sync};
use crate::error::{Checked, malformed, unsupported};
use crate::float::Rounding;
use crate::ir::Pure;
use crate::syntax::Operand;
use crate::types::Type;

pub struct Statement<'a> {
    pub opcode: &'a str,
    /// Those that have not been taken yet. An instruction with any left over is refused.
    pub modifiers: RefCell<Vec<&'a str>>,
    pub operands: Vec<Operand<'a>>,
}

pub type Lowering = fn(&mut Builder, &Statement) -> Checked;

/// `None` if the machine lacks the instruction.
pub fn lowering(opcode: &str, modifiers: &[&str]) -> Option<Lowering> {
    let is_float = modifiers.iter().any(|name| Type::named(name).and_then(Type::format).is_some());
    Some(match opcode {
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" if is_float => {
            real::lower
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" => {
            real::lower
        }
        "addc" | "subc" | "madc" => integer::with_carry,
        "add" | "sub" | "mad" if modifiers.contains(&"cc") => integer::with_carry,
        "add" | "sub" | "div" | "rem" | "min" | "max" | "abs" | "neg" | "sad" => {
            integer::arithmetic
        }
        "mul" | "mad" | "mul24" | "mad24" => integer::product,
        "dp4a" | "dp2a" => integer::dot_product,
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" => bits::logic,
        "shl" | "shr" | "shf" => bits::shift,
        "popc" | "clz" | "bfind" | "brev" => bits::scan,
        "bfe" | "bfi" | "bmsk" | "szext" | "fns" => bits::field,
        "prmt" => bits::permute,
        "mov" => bits::mov,
        "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" => integer::video,
        "vadd4" | "vsub4" | "vavrg4" | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => integer::video,
        "setp" => compare::setp,
        "set" => compare::set,
        "selp" | "slct" => compare::select,
        "testp" => compare::testp,
        "cvt" if modifiers.contains(&"pack") => convert::pack,
        "cvt" => convert::lower,
        "ld" | "ldu" => memory::load,
        "st" => memory::store,
        "atom" | "red" => atomic::lower,
        "cvta" | "isspacep" => memory::address_space,
        "prefetch" | "prefetchu" | "applypriority" | "discard" | "createpolicy" | "pmevent" => {
            memory::hint
        }
        "cp" => asynchronous::copy,
        "mbarrier" => asynchronous::mbarrier,
        "mma" => mma::mma,
        "wmma" if modifiers.contains(&"mma") => mma::wmma,
        "wmma" => matrix::wmma_transfer,
        "ldmatrix" | "stmatrix" => matrix::transfer,
        "movmatrix" => matrix::transpose,
        "griddepcontrol" => sync::grid_dependency,
        "membar" | "fence" => sync::fence,
        "bar" | "barrier" => sync::barrier,
        "shfl" | "vote" | "match" | "redux" | "activemask" => sync::exchange,
        "bra" | "brx" | "ret" | "exit" | "trap" | "brkpt" | "nanosleep" => call::jump,
        "call" => call::call,
        _ => return None,
    })
}

/// What CUDA calls the feature that an instruction belongs to, if the machine lacks all of that feature.
pub fn cuda_name(opcode: &str, modifiers: &[&str]) -> Option<&'static str> {
    let has = |wanted: &[&str]| modifiers.iter().any(|modifier| wanted.contains(modifier));
    Some(match opcode {
        "tex" | "tld4" | "txq" => "textures",
        "suld" | "sust" | "sured" | "suq" => "surfaces",
        "wgmma" | "setmaxnreg" => "Hopper's warpgroups",
        "tcgen05" => "Blackwell's tensor memory",
        "multimem" => "multicast memory",
        "cp" | "tensormap" if opcode != "cp" || has(&["bulk"]) => {
            "Hopper's tensor memory accelerator"
        }
        "mbarrier" if has(&["expect_tx", "complete_tx"]) => "Hopper's transaction barriers",
        "mapa" | "getctarank" => "thread block clusters",
        _ if has(&["shared::cluster"]) || (opcode == "barrier" && has(&["cluster"])) => {
            "thread block clusters"
        }
        _ => return None,
    })
}

impl<'a> Statement<'a> {
    /// Takes the first modifier that `parse` accepts.
    pub fn take<T>(&self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.borrow_mut();
        let found = modifiers.iter().enumerate().find_map(|(at, name)| Some((at, parse(name)?)));
        found.map(|(at, value)| (modifiers.remove(at), value).1)
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.one_of(&[modifier]).is_some()
    }

    pub fn one_of(&self, modifiers: &[&str]) -> Option<&'a str> {
        self.take(|name| modifiers.contains(&name).then_some(name))
    }

    /// Takes one of some modifiers, and gives what it stands for.
    pub fn choose<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        self.take(|name| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1))
    }

    /// Takes the next type, which `is_allowed` must accept.
    pub fn of_type(&self, is_allowed: impl Fn(Type) -> bool) -> Checked<Type> {
        self.take(Type::named)
            .filter(|&of| of.bits() <= 64 && is_allowed(of))
            .map_or_else(other_form, Ok)
    }

    /// Takes an integer type of 16 bits or more.
    pub fn integer_type(&self) -> Checked<Type> {
        self.of_type(|of| of.is_integer() && of.bits() >= 16)
    }

    /// Takes a rounding mode that ends with `suffix`, which is `i` for those that round to an integer.
    pub fn rounding(&self, suffix: &str) -> Option<Rounding> {
        self.take(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn operands<const N: usize>(&self) -> Checked<&[Operand<'a>; N]> {
        self.operands[..].try_into().or_else(|_| self.miscounted())
    }

    pub fn miscounted<T>(&self) -> Checked<T> {
        malformed(format!("it cannot have {} operands", self.operands.len()))
    }
}

impl Builder<'_, '_> {
    /// Lowers a statement that is one computation, with an output and inputs of these types.
    pub fn lower(&mut self, s: &Statement, pure: Pure, result: Type, inputs: &[Type]) -> Checked {
        if s.operands.len() != 1 + inputs.len() {
            return s.miscounted();
        }
        let inputs = s.operands[1..].iter().zip(inputs).map(|(input, &of)| self.input(input, of));
        let inputs = inputs.collect::<Checked<Vec<_>>>()?;
        let value = self.compute(pure, result.bits() == 64, &inputs);
        self.assign(&s.operands[0], result, value)
    }
}

/// Refuses a combination of modifiers.
pub fn other_form<T>() -> Checked<T> {
    unsupported("this form of the instruction")
}
