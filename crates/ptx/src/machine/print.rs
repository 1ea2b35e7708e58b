//! The text of `printf`.

use fish_printf::Arg;

use super::Attempt;
use super::memory::Memory;
use crate::limits::PRINTED_BYTES;

/// One thread's view of memory.
pub struct Thread<'t, 'm, 'a> {
    pub memory: &'t mut Memory<'m, 'a>,
    pub lane: usize,
}

impl Thread<'_, '_, '_> {
    /// A C string, cut at `most` bytes.
    pub fn string(&mut self, address: u64, most: usize) -> Attempt<String> {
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
    fn argument(&mut self, next: &mut u64, bytes: usize) -> Attempt<u64> {
        let address = next.wrapping_add(next.wrapping_neg() % bytes as u64);
        *next = address.wrapping_add(bytes as u64);
        self.memory.read(address, bytes, self.lane)
    }

    /// The text that `format` makes of the arguments at `next`, and their number. As on a GPU, a
    /// conversion that makes no sense is printed as it stands.
    pub fn format(&mut self, format: &str, mut next: u64) -> Attempt<(String, u64)> {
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
