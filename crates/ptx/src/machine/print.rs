//! `printf` and `assert`.

use fish_printf::Arg;

use super::memory::Memory;
use super::{Step, mistake};
use crate::error::FaultKind;
use crate::lanes::{LANES, Register, Registers, lanes_of};
use crate::limits::PRINTED_BYTES;

/// One thread's view of memory.
struct Thread<'t, 'm, 'a> {
    memory: &'t mut Memory<'m, 'a>,
    lane: usize,
}

impl Thread<'_, '_, '_> {
    /// A C string, cut at `most` bytes.
    fn string(&mut self, address: u64, most: usize) -> Step<String> {
        let mut bytes = Vec::new();
        while bytes.len() < most {
            match self.memory.read(address.wrapping_add(bytes.len() as u64), 1, self.lane)? {
                0 => break,
                byte => bytes.push(byte as u8),
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Reads the next argument. Each is aligned to its size.
    fn argument(&mut self, next: &mut u64, bytes: usize) -> Step<u64> {
        let address = next.wrapping_add(next.wrapping_neg() % bytes as u64);
        *next = address.wrapping_add(bytes as u64);
        self.memory.read(address, bytes, self.lane)
    }

    /// The text that `format` makes of the arguments at `next`, and their number. As on a GPU, a
    /// conversion that makes no sense is printed as it stands.
    fn format(&mut self, format: &str, mut next: u64) -> Step<(String, u64)> {
        let (mut text, mut count, mut rest) = (String::new(), 0, format);
        while let (Some(start), ..PRINTED_BYTES) = (rest.find('%'), text.len()) {
            text.push_str(&rest[..start]);
            let after = rest[start + 1..]
                .trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .*".contains(c));
            let mut head = rest[start..rest.len() - after.len()].to_owned();
            let unsized_rest = after.trim_start_matches(['h', 'l', 'z', 'j', 't']);
            let (size, conversion) =
                (&after[..after.len() - unsized_rest.len()], unsized_rest.chars().next());
            let end = rest.len() - unsized_rest.len() + conversion.map_or(0, char::len_utf8);
            let written = &rest[start..end];
            rest = &rest[end..];

            for _ in 0..head.matches('*').count().min(2) {
                head = head.replacen('*', &(self.argument(&mut next, 4)? as i32).to_string(), 1);
            }
            let numbers =
                head.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
            let is_modest = numbers
                .clone()
                .all(|digits| digits.parse().is_ok_and(|n: usize| n <= PRINTED_BYTES));
            let precision = head.split_once('.').map(|(_, digits)| digits.parse().unwrap_or(0));
            let (bytes, spare) = match size {
                "" => (4, 32),
                "h" => (4, 48),
                "hh" => (4, 56),
                _ => (8, 0),
            };
            let argument = match conversion {
                Some('%') => {
                    text.push('%');
                    continue;
                }
                Some('d' | 'i') => {
                    Arg::SInt((self.argument(&mut next, bytes)? << spare) as i64 >> spare, 64)
                }
                Some('u' | 'o' | 'x' | 'X') => {
                    Arg::UInt(self.argument(&mut next, bytes)? << spare >> spare)
                }
                Some('c') => Arg::UInt(self.argument(&mut next, 4)? & 255),
                Some('p') => Arg::UInt(self.argument(&mut next, 8)?),
                Some('f' | 'F' | 'e' | 'E' | 'g' | 'G' | 'a' | 'A') => {
                    Arg::Float(f64::from_bits(self.argument(&mut next, 8)?))
                }
                Some('s') => Arg::String(match self.argument(&mut next, 8)? {
                    0 => "(null)".into(),
                    address => {
                        self.string(address, precision.unwrap_or(usize::MAX).min(PRINTED_BYTES))?
                    }
                }),
                _ => {
                    text.push_str(written);
                    continue;
                }
            };
            head.extend(conversion);
            if !is_modest
                || fish_printf::printf_c_locale(&mut text, &head[..], &mut [argument]).is_err()
            {
                text.push_str(written);
            }
            count += 1;
        }
        Ok((text + rest, count))
    }
}

pub fn print(
    memory: &mut Memory,
    registers: &mut Registers,
    operands: &[Register],
    mask: u32,
) -> Step {
    let [formats, arguments] = [1, 2].map(|place| registers.get(operands[place]));
    let mut counts = [0; LANES];
    for lane in lanes_of(mask) {
        let mut thread = Thread { memory, lane };
        let format = thread.string(formats[lane], PRINTED_BYTES)?;
        let (text, count) = thread.format(&format, arguments[lane])?;
        memory.context.run.launch.print.inspect(|print| print(&text));
        counts[lane] = count;
    }
    registers.set(operands[0], mask, counts);
    Ok(())
}

pub fn fail_assertion(
    memory: &mut Memory,
    registers: &Registers,
    operands: &[Register],
    mask: u32,
) -> Step {
    let lane = mask.trailing_zeros() as usize % LANES;
    let [condition, file, line] = [1, 2, 3].map(|place| registers.get(operands[place])[lane]);
    let mut thread = Thread { memory, lane };
    let (condition, file) =
        (thread.string(condition, PRINTED_BYTES)?, thread.string(file, PRINTED_BYTES)?);
    mistake(
        FaultKind::Assertion,
        lane,
        format!("the assertion `{condition}` of {file}:{line} failed"),
    )
}
