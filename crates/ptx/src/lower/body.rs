//! Reads the body of a function: its scopes, declarations, labels and instructions.

use std::collections::HashMap;

use super::builder::{Builder, STACK_ALIGNMENT, Scope, Symbol};
use super::statement::{Lowering, Statement, cuda_name, lowering};
use super::{Linker, call};
use crate::error::{Checked, LoadError, Refusal, at_most, malformed, unsupported};
use crate::ir::{Function, Op, Pure, Slot};
use crate::limits;
use crate::module::{Module, Place};
use crate::syntax::{Cursor, Declaration, Definition, Operand, Token};
use crate::types::{Space, Type};

/// Adds the module's function `number` to the program, at `place` among its functions.
pub(super) fn lower(
    module: &Module,
    linker: &mut Linker,
    number: usize,
    place: usize,
) -> Result<(), LoadError> {
    let definition = &module.outline.functions[number];
    linker.program.refusal = linker.program.refusal.take().or(definition.refusal.clone());
    let cursor = Cursor::new(&module.text, definition.body.unwrap_or_default());
    let builder = Builder {
        module,
        linker,
        function: place,
        code: Vec::new(),
        scopes: vec![Scope::default()],
        stack: (0, 0),
        register_results: Vec::new(),
        carry: None,
        guard: None,
        place: Place { line: cursor.position().line(), ..Place::default() },
        counts: false,
    };
    let mut reader = Reader { builder, cursor, callers: HashMap::new() };
    reader.function(definition).map_err(|refusal| reader.locate(refusal))
}

struct Reader<'a, 'l> {
    builder: Builder<'a, 'l>,
    cursor: Cursor<'a>,
    /// For each file, line and column that was inlined, the outermost call.
    callers: HashMap<[u32; 3], (u32, u32)>,
}

impl<'a> Reader<'a, '_> {
    /// Gives a refusal the place of the statement that is being read.
    fn locate(&self, refusal: Refusal) -> LoadError {
        let Builder { place, module, .. } = self.builder;
        match place.source {
            (_, 0) => refusal.at_line(place.line),
            _ => refusal.at(format!("{}, PTX line {}", module.describe(place), place.line)),
        }
    }

    fn function(&mut self, definition: &Definition) -> Checked {
        let mut function = Function::default();
        if definition.is_entry {
            self.kernel_parameters(&definition.parameters)?;
        } else {
            for parameter in &definition.parameters {
                function.parameters.push(call::declare(&mut self.builder, parameter, false)?);
            }
            for result in &definition.results {
                function.results.push(call::declare(&mut self.builder, result, true)?);
            }
        }
        while self.statement()? {}
        let builder = &mut self.builder;
        if let Some((label, instruction, _)) = builder.scopes[0].branches.first().cloned() {
            builder.place = builder.code[instruction].place;
            return malformed(format!("the label {label} is not defined"));
        }
        builder.guard = None;
        call::leave(builder);

        let program = &mut builder.linker.program;
        function.stack_bytes = builder.stack.1.next_multiple_of(STACK_ALIGNMENT);
        function.code = program.code.len()..program.code.len() + builder.code.len();
        for instruction in &mut builder.code {
            if let Op::Branch(targets) = &mut instruction.op {
                targets.iter_mut().for_each(|target| *target += function.code.start);
            }
        }
        program.code.append(&mut builder.code);
        program.functions[builder.function] = function;
        Ok(())
    }

    fn kernel_parameters(&mut self, parameters: &[Declaration]) -> Checked {
        let mut end = 0usize;
        for (index, parameter) in parameters.iter().enumerate() {
            let slot =
                Slot { offset: end.next_multiple_of(parameter.alignment), bytes: parameter.bytes };
            end = slot.offset + slot.bytes;
            at_most(end, limits::PARAMETER_BYTES, "the bytes of a kernel's parameters")?;
            self.builder.linker.program.parameters.push(slot);
            self.builder.scope().symbols.insert(parameter.name.clone(), Symbol::Parameter(index));
        }
        Ok(())
    }

    /// Reads one statement, and says whether the body goes on.
    fn statement(&mut self) -> Checked<bool> {
        let position = self.cursor.position();
        (self.builder.place.line, self.builder.place.offset) =
            (position.line(), position.offset() as u32);
        if self.cursor.skip('{') {
            at_most(self.builder.scopes.len(), limits::NESTING, "the nesting of braces")?;
            self.builder.scopes.push(Scope { stack: self.builder.stack.0, ..Scope::default() });
        } else if self.cursor.skip('}') {
            self.close_scope();
        } else if let Some(directive) = self.cursor.dotted() {
            self.directive(directive)?;
        } else if self.cursor.skip('@') {
            let wanted = !self.cursor.skip('!');
            let (predicate, opcode) = (self.cursor.name()?, self.cursor.name()?);
            self.instruction(Some((predicate, wanted)), opcode)?;
        } else if !self.cursor.skip(';') {
            let name = self.cursor.name()?;
            if self.cursor.skip(':') { self.label(name) } else { self.instruction(None, name) }?;
        }
        self.builder.linker.check_size()?;
        Ok(self.builder.scopes.len() > 1)
    }

    fn close_scope(&mut self) {
        let builder = &mut self.builder;
        let scope = builder.scopes.pop().unwrap_or_default();
        builder.stack.0 = scope.stack;
        for (label, instruction, which) in scope.branches {
            match (scope.labels.get(&label[..]), &mut builder.code[instruction].op) {
                (Some(&target), Op::Branch(targets)) => targets[which] = target,
                _ => builder.scope().branches.push((label, instruction, which)),
            }
        }
    }

    fn label(&mut self, name: &'a str) -> Checked {
        let (cursor, next) = (&mut self.cursor, self.builder.code.len());
        let scope = self.builder.scope();
        if cursor.take(Token::Dotted("branchtargets")) {
            let targets = cursor.list(';', Cursor::name)?;
            scope.symbols.insert(name.into(), Symbol::BranchTargets(targets.into()));
        } else if let Token::Dotted("callprototype" | "calltargets") = cursor.peek() {
            // An indirect call is checked against the function that it reaches.
            cursor.skip_past(';')?;
        } else if scope.labels.insert(name, next).is_some() {
            return malformed(format!("the label {name} is defined twice"));
        }
        Ok(())
    }

    fn directive(&mut self, directive: &str) -> Checked {
        match (directive, Space::named(directive)) {
            ("loc", _) => self.location(),
            ("pragma", _) => self.cursor.skip_past(';'),
            ("extern", _) => Ok(()),
            (_, Some(space)) => {
                let declared = self.cursor.declarations(space)?;
                declared.into_iter().try_for_each(|one| self.builder.declare(one))
            }
            _ => unsupported(format_args!("`.{directive}`")),
        }
    }

    /// `.loc file line column`, and perhaps `, function_name label, inlined_at file line column`.
    fn location(&mut self) -> Checked {
        let cursor = &mut self.cursor;
        let triple = |cursor: &mut Cursor| -> Checked<[u32; 3]> {
            Ok([cursor.count()?, cursor.count()?, cursor.count()?].map(|number| number as u32))
        };
        let here = triple(cursor)?;
        let mut caller = (here[0], here[1]);
        while cursor.skip(',') {
            if cursor.name()? == "inlined_at" {
                let call = triple(cursor)?;
                caller = self.callers.get(&call).copied().unwrap_or((call[0], call[1]));
            } else {
                cursor.name().and_then(|_| cursor.offset())?;
            }
        }
        self.callers.insert(here, caller);
        // Line 0 marks code that belongs to no line, for which the one before is the best guess.
        if here[1] != 0 {
            (self.builder.place.source, self.builder.place.caller) = ((here[0], here[1]), caller);
        }
        Ok(())
    }

    fn instruction(&mut self, guard: Option<(&str, bool)>, opcode: &'a str) -> Checked {
        let modifiers: Vec<_> = std::iter::from_fn(|| self.cursor.dotted()).take(32).collect();
        let written = || modifiers.iter().fold(opcode.to_owned(), |text, one| text + "." + one);
        let (operands, start) = (self.cursor.clone(), self.builder.code.len());
        let branches = self.builder.scope().branches.len();
        (self.builder.guard, self.builder.counts) = (None, true);
        if let Some((predicate, wanted)) = guard {
            let register = self.builder.input(&Operand::Name(predicate, 0), Type::Predicate)?;
            self.builder.guard = Some((register, wanted));
        }
        let guard = self.builder.guard;
        let lowered = match (cuda_name(opcode, &modifiers), lowering(opcode, &modifiers)) {
            (Some(name), _) => {
                unsupported(format_args!("the instruction `{}`, for {name},", written()))
            }
            (None, None) => unsupported(format_args!("the instruction `{}`", written())),
            (None, Some(lower)) => self.lower(lower, opcode, &modifiers).map_err(|mut refusal| {
                refusal.reason = format!("in `{}`, {}", written(), refusal.reason);
                refusal
            }),
        };
        match lowered {
            Err(refusal) if !refusal.is_malformed => {
                self.builder.code.truncate(start);
                self.builder.scope().branches.truncate(branches);
                (self.cursor, self.builder.guard) = (operands, guard);
                self.opaque(refusal)
            }
            other => other,
        }
    }

    fn lower(&mut self, lower: Lowering, opcode: &'a str, modifiers: &[&'a str]) -> Checked {
        let operands = self.cursor.operands(opcode == "call")?;
        let statement = Statement { opcode, modifiers: modifiers.to_vec().into(), operands };
        // The first of two outputs may be the guard itself.
        if let (Some((guard, wanted)), Some(Operand::Both(..))) =
            (self.builder.guard, statement.operands.first())
        {
            self.builder.guard = Some((self.builder.apply(Pure::Copy, &[guard]), wanted));
        }
        lower(&mut self.builder, &statement)?;
        let left_over = statement.modifiers.borrow().first().copied();
        left_over.map_or(Ok(()), |modifier| unsupported(format_args!("`.{modifier}`")))
    }

    /// Skips the operands of an instruction that the machine lacks. Any register in the first may be written.
    fn opaque(&mut self, refusal: Refusal) -> Checked {
        let (mut outputs, mut depth) = (Vec::new(), 0usize);
        loop {
            match self.cursor.peek() {
                Token::Symbol('{' | '(') => depth += 1,
                Token::Symbol('}' | ')') => depth = depth.saturating_sub(1),
                Token::Symbol(',') if depth > 0 => {}
                Token::Symbol(',' | ';' | '[') | Token::End => break,
                Token::Name(name) => {
                    if let Some(Symbol::Register(register, _)) = self.builder.find(name)? {
                        outputs.push(register);
                    }
                }
                _ => {}
            }
            self.cursor.next();
        }
        let error = self.locate(refusal);
        self.builder.emit(Op::Opaque(error.into()), &outputs, &[]);
        self.cursor.skip_past(';')
    }
}

impl<'a> Builder<'a, '_> {
    /// The innermost scope. That of the parameters is never closed.
    pub fn scope(&mut self) -> &mut Scope<'a> {
        let innermost = self.scopes.len() - 1;
        &mut self.scopes[innermost]
    }

    fn declare(&mut self, declared: Declaration) -> Checked {
        let of = declared.element;
        let symbol = match (declared.space, declared.registers) {
            (Space::Register, Some(count)) => {
                self.scope().ranges.insert(declared.name, (count, of));
                return Ok(());
            }
            (Space::Register, None) => Symbol::Register(self.register(of.bits() == 64, false), of),
            (Space::Shared, _) => Symbol::Shared(self.linker.place_shared(&declared)?),
            (Space::Local | Space::Parameter, _) => {
                Symbol::Stack(self.reserve_stack(declared.bytes, declared.alignment)?)
            }
            _ => return unsupported("a global or constant variable inside a function"),
        };
        self.scope().symbols.insert(declared.name, symbol);
        self.linker.check_size()
    }
}
