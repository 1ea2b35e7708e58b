//! What the PTX says of a module, and a cubin does not.

use anabranch_ptx::Module;

use crate::backend::Interface;

/// The instruction by which a kernel that starts early waits for those before it.
const WAIT: &str = "griddepcontrol.wait";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Summary {
    /// Whether it calls `printf`.
    pub prints: bool,
    /// Its kernels. There are none if the PTX cannot be read.
    pub entries: Vec<Entry>,
    /// If any kernel [has late loads](Entry::has_late_loads), the PTX with plain loads in place of them all.
    pub coherent: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub symbol: String,
    pub interface: Interface,
    /// Whether it reads through the non-coherent cache after it has waited for earlier kernels. The assembler
    /// may move such a load above the wait.
    pub has_late_loads: bool,
}

impl Summary {
    /// Looks for written parameters in the kernel that is `wanted`, or else in all.
    pub fn of(ptx: &str, wanted: Option<&str>) -> Self {
        let (module, waits) = (Module::parse(ptx.into()).ok(), ptx.contains(WAIT));
        let mut coherent: Option<String> = None;
        let entry = |(symbol, sizes): (String, Vec<usize>)| {
            let mut rewritten = module
                .as_ref()
                .filter(|_| waits)
                .and_then(|module| module.with_coherent_loads(&symbol));
            let has_late_loads = rewritten.is_some();
            if let Some(earlier) = coherent.as_ref().filter(|_| has_late_loads) {
                let earlier = Module::parse(earlier.clone()).ok();
                rewritten = earlier.and_then(|module| module.with_coherent_loads(&symbol));
            }
            coherent = rewritten.or(coherent.take());
            let module = module.as_ref().filter(|_| wanted.is_none_or(|wanted| wanted == symbol));
            let stores = module.map(|module| module.written_parameters(&symbol));
            let interface = Interface::new(sizes, stores.unwrap_or_default());
            Entry { symbol, interface, has_late_loads }
        };
        let signatures = anabranch_ptx::signatures(ptx).unwrap_or_default();
        let entries = signatures.into_iter().map(entry).collect();
        Self { prints: ptx.is_empty() || ptx.contains("vprintf"), entries, coherent }
    }

    /// For code whose PTX is not at hand.
    pub fn unknown() -> Self {
        Self { prints: true, ..Self::default() }
    }

    /// A line for `prints`, one for each kernel, an empty one, and any PTX. A kernel's fields are separated by
    /// tabs: its symbol, `has_late_loads`, and for each parameter its size and perhaps the place of a store.
    pub(super) fn encode(&self) -> String {
        let mut text = format!("{}\n", self.prints);
        for Entry { symbol, interface, has_late_loads } in &self.entries {
            text += &format!("{symbol}\t{has_late_loads}");
            for (size, store) in interface.sizes.iter().zip(&interface.stores) {
                let place = store.as_deref().unwrap_or_default().replace(char::is_control, " ");
                text += &format!("\t{size} {place}");
            }
            text.push('\n');
        }
        text + "\n" + self.coherent.as_deref().unwrap_or_default()
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let (heading, coherent) = text.split_once("\n\n")?;
        let entry = |line: &str| {
            let mut fields = line.split('\t');
            let (symbol, has_late_loads) = (fields.next()?.into(), fields.next()?.parse().ok()?);
            let parameter = |field: &str| {
                let (size, place) = field.split_once(' ')?;
                Some((size.parse::<usize>().ok()?, (!place.is_empty()).then(|| place.to_owned())))
            };
            let (sizes, stores) = fields.map(parameter).collect::<Option<_>>()?;
            Some(Entry { symbol, interface: Interface { sizes, stores }, has_late_loads })
        };
        let mut lines = heading.lines();
        Some(Self {
            prints: lines.next()?.parse().ok()?,
            entries: lines.map(entry).collect::<Option<_>>()?,
            coherent: (!coherent.is_empty()).then(|| coherent.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel that loads through the non-coherent cache and stores the value, with this before.
    fn kernel(name: &str, before: &str) -> String {
        format!(
            ".visible .entry {name}(.param .u64 x, .param .u32 n, .param .u64 y) {{
                .reg .b32 %word; .reg .b64 %x, %y; ld.param.u64 %x, [x]; ld.param.u64 %y, [y];
                {before} ld.global.nc.u32 %word, [%x]; st.global.u32 [%y], %word; ret;
            }}\n\n"
        )
    }

    #[test]
    fn the_late_loads_of_all_kernels_are_rewritten_and_the_cache_keeps_everything() {
        let wait = &format!("{WAIT};");
        let kernels = [kernel("first", wait), kernel("plain", ""), kernel("last", wait)].concat();
        let ptx = format!(".version 7.8\n.target sm_90\n.address_size 64\n{kernels}");
        let summary = Summary::of(&ptx, None);
        let late = Vec::from_iter(summary.entries.iter().map(|entry| entry.has_late_loads));
        assert_eq!(late, [true, false, true]);
        assert_eq!(summary.coherent.as_ref().unwrap().matches(".nc").count(), 1);
        let Interface { sizes, stores } = &summary.entries[0].interface;
        assert_eq!(sizes[..], [8, 4, 8]);
        assert_eq!(stores[..], [None, None, Some("PTX line 6".into())]);
        for summary in [summary, Summary::unknown(), Summary::of(&ptx.replace(wait, ""), None)] {
            assert_eq!(Summary::decode(&summary.encode()), Some(summary));
        }
    }
}
