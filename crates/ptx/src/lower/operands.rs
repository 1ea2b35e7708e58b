//! Finds what the operands of an instruction name, and checks their sizes.

use super::builder::{Builder, Symbol};
use crate::error::{Checked, malformed, unsupported};
use crate::ir::{Op, Pure, Register, Special};
use crate::syntax::Operand;
use crate::types::{Type, window};

impl<'a> Builder<'a, '_> {
    pub fn find(&mut self, name: &str) -> Checked<Option<Symbol<'a>>> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let index = name[prefix.len()..].parse().unwrap_or(usize::MAX);
        for depth in (0..self.scopes.len()).rev() {
            let scope = &self.scopes[depth];
            if let Some(symbol) = scope.symbols.get(name) {
                return Ok(Some(symbol.clone()));
            }
            if let Some(&(_, of)) = scope.ranges.get(prefix).filter(|range| index < range.0) {
                let symbol = Symbol::Register(self.register(of.bits() == 64, false), of);
                self.scopes[depth].symbols.insert(name.into(), symbol.clone());
                return Ok(Some(symbol));
            }
        }
        let module = self.module;
        let Some(&number) = module.variable_numbers.get(name) else {
            return Ok(module.outline.function_numbers.get(name).copied().map(Symbol::Function));
        };
        Ok(Some(match (module.addresses[number], self.linker.shared.get(&number)) {
            (0, Some(&address)) => Symbol::Shared(address),
            (0, None) => {
                let address = self.linker.place_shared(&module.outline.variables[number].0)?;
                self.linker.shared.insert(number, address);
                Symbol::Shared(address)
            }
            (address, _) => Symbol::Global(address),
        }))
    }

    pub fn symbol(&mut self, name: &str) -> Checked<Symbol<'a>> {
        self.find(name)?.map_or_else(|| malformed(format!("{name} is not declared")), Ok)
    }

    /// A register that is declared with the size of `of`, or with more if it `may_be_larger`.
    fn declared(&mut self, name: &str, of: Type, may_be_larger: bool) -> Checked<Register> {
        let Symbol::Register(register, declared) = self.symbol(name)? else {
            return malformed(format!("{name} is not a register"));
        };
        let (has, needs) = (declared.bits(), of.bits());
        if has == needs || (may_be_larger && has > needs && of != Type::Predicate) {
            return Ok(register);
        }
        malformed(format!("{name} has {has} bits, but the instruction needs {needs}"))
    }

    /// A register that holds the value of an input, and is as wide as `of`.
    pub fn input(&mut self, operand: &Operand, of: Type) -> Checked<Register> {
        self.read(operand, of, false)
    }

    /// The same for a store or a conversion, which takes the low bits of a larger register.
    pub fn low_input(&mut self, operand: &Operand, of: Type) -> Checked<Register> {
        self.read(operand, of, true)
    }

    /// An integer input, extended to a whole register.
    pub fn integer_input(&mut self, operand: &Operand, of: Type) -> Checked<Register> {
        let register = self.input(operand, of)?;
        Ok(self.resize(register, of, register.is_wide))
    }

    fn read(&mut self, operand: &Operand, of: Type, may_be_larger: bool) -> Checked<Register> {
        let is_wide = of.bits() == 64;
        let register = match *operand {
            Operand::Number(number) => return Ok(self.constant(number.bits_as(of)?, is_wide)),
            Operand::Not(name) if of == Type::Predicate => {
                let predicate = self.declared(name, of, false)?;
                return Ok(self.apply(Pure::Not, &[predicate]));
            }
            Operand::Component(name, component) if of.is_integer() => {
                self.special(name, component)?
            }
            Operand::Name(name, offset) => match self.find(name)? {
                Some(Symbol::Register(..)) if offset == 0 => {
                    self.declared(name, of, may_be_larger)?
                }
                Some(symbol) if of.is_integer() => self.address_of(&symbol, offset)?,
                None if name.starts_with('%') && of.is_integer() => self.special(name, "")?,
                _ => self
                    .symbol(name)
                    .and_then(|_| malformed(format!("{name} is not a register")))?,
            },
            _ => return malformed("an input is neither a register nor a constant"),
        };
        Ok(match register.is_wide == is_wide {
            true => register,
            false => self.resize(register, Type::Unsigned(32), is_wide),
        })
    }

    /// The address of a variable or function, in a wide register. A shared variable's is within its
    /// state space, and any other is generic.
    pub fn address_of(&mut self, symbol: &Symbol, offset: i64) -> Checked<Register> {
        let address = match *symbol {
            Symbol::Stack(slot) => {
                let place = slot.offset.wrapping_add_signed(offset as isize);
                return Ok(self.value(Op::StackAddress(place), true, &[]));
            }
            Symbol::Parameter(index) => {
                window::PARAMETERS + self.linker.program.parameters[index].offset as u64
            }
            Symbol::Shared(address) | Symbol::Global(address) => address,
            Symbol::Function(number) => window::FUNCTIONS + number as u64,
            _ => return malformed("an operand has no address"),
        };
        Ok(self.constant(address.wrapping_add_signed(offset), true))
    }

    fn special(&mut self, name: &str, component: &str) -> Checked<Register> {
        let axis = ["x", "y", "z"].iter().position(|axis| *axis == component);
        let special = match (name, axis) {
            ("%tid", Some(axis)) => Special::Thread(axis),
            ("%ctaid", Some(axis)) => Special::Block(axis),
            ("%ntid", Some(axis)) => Special::Threads(axis),
            ("%nctaid", Some(axis)) => Special::Blocks(axis),
            ("%laneid", None) => Special::Lane,
            ("%warpid", None) => Special::Warp,
            ("%dynamic_smem_size", None) => Special::DynamicSharedBytes,
            ("%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo", None) => {
                return Ok(self.read_special(Special::Nanoseconds));
            }
            // CUDA's headers put the two halves of the address together.
            ("%envreg1" | "%envreg2", None) => {
                let address = self.read_special(Special::GridWorkspace);
                return Ok(self.part(address, if name == "%envreg1" { 32 } else { 0 }, 32));
            }
            ("%reserved_smem_offset_1", None) => {
                let address = self.linker.reserved_shared()?;
                return Ok(self.constant(address, false));
            }
            ("%nwarpid", None) => return Ok(self.constant(32, false)),
            ("%smid" | "%envreg0", None) => return Ok(self.constant(0, false)),
            ("%nsmid", None) => return Ok(self.constant(1, false)),
            _ if name.contains("cluster") => {
                return unsupported(format_args!("{name}, for thread block clusters,"));
            }
            _ => {
                let (first, is_inverted) = match name {
                    "%lanemask_eq" => (1, false),
                    "%lanemask_lt" => (!0, true),
                    "%lanemask_le" => (!1, true),
                    "%lanemask_ge" => (!0, false),
                    "%lanemask_gt" => (!1, false),
                    _ => return unsupported(format_args!("the undeclared register {name}")),
                };
                let inputs = [self.constant(first, false), self.read_special(Special::Lane)];
                let mask = self.apply(Pure::ShiftLeft, &inputs);
                return Ok(if is_inverted { self.apply(Pure::Not, &[mask]) } else { mask });
            }
        };
        Ok(self.read_special(special))
    }

    pub fn read_special(&mut self, special: Special) -> Register {
        let is_wide = matches!(special, Special::Nanoseconds | Special::GridWorkspace);
        let guard = self.guard.take();
        let value = self.value(Op::Special(special), is_wide, &[]);
        self.guard = guard;
        value
    }

    /// The registers of a vector of inputs, each of type `of`.
    pub fn inputs(&mut self, vector: &Operand, of: Type) -> Checked<Vec<Register>> {
        items(vector).iter().map(|input| self.input(input, of)).collect()
    }

    /// The same for outputs.
    pub fn outputs(&mut self, vector: &Operand, of: Type) -> Checked<Vec<Register>> {
        items(vector).iter().map(|output| self.output(output, of, false)).collect()
    }

    /// The register of an output. `_` discards it.
    pub fn output(
        &mut self,
        operand: &Operand,
        of: Type,
        may_be_larger: bool,
    ) -> Checked<Register> {
        match *operand {
            Operand::Name("_", 0) => Ok(self.temporary(of.bits() == 64)),
            Operand::Name(name, 0) => self.declared(name, of, may_be_larger),
            _ => malformed("an output is not a register"),
        }
    }

    /// Writes `value`, which is as wide as `of`, to an output. See [`move_to`](Self::move_to).
    pub fn assign(&mut self, operand: &Operand, of: Type, value: Register) -> Checked {
        let output = self.output(operand, of, false)?;
        self.move_to(output, value);
        Ok(())
    }
}

/// The two outputs of `d|p`. If there is just one, the second is discarded.
pub fn both<'a>(operand: &Operand<'a>) -> [Operand<'a>; 2] {
    match *operand {
        Operand::Both(first, second) => [first, second].map(|name| Operand::Name(name, 0)),
        _ => [operand.clone(), Operand::Name("_", 0)],
    }
}

/// The elements of a vector, or else the operand itself.
pub fn items<'s, 'a>(operand: &'s Operand<'a>) -> &'s [Operand<'a>] {
    if let Operand::List(all) = operand { all } else { std::slice::from_ref(operand) }
}
