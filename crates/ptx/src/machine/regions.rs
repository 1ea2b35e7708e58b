//! The global memory that a launch may use: its operands, its module's variables, the heap, and the allocations
//! that it is told of when it asks.

use std::fmt;

use crate::analysis::origins::Origins;
use crate::launch::{Allocation, Blocks, Launch, Role};
use crate::module::{Module, demangle};

/// A range of addresses, and the host's memory behind it.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub start: u64,
    pub bytes: u64,
    /// The host's address of the first byte, whose provenance has been exposed.
    pub host: usize,
    /// The host's address of all the block's shared memory, or of all the warp's stacks. 0 for global memory.
    pub base: usize,
    pub area: Area,
    pub is_writable: bool,
    /// Whether a site that has used it once may use any of it for as long as the launch runs.
    pub lasts: bool,
    pub name: Name<'a>,
    pub blocks: Option<&'a Blocks<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Area {
    Global,
    Shared,
    Local,
    Parameters,
}

#[derive(Clone, Copy)]
pub enum Name<'a> {
    /// The number of its parameter.
    Operand(usize, Role),
    /// Its symbol.
    Variable(&'a str),
    /// Its address.
    Allocation(usize),
    /// Memory that is named by this whole phrase.
    Other(&'a str),
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operand(parameter, Role::Item(item)) => {
                write!(f, "item {item} of parameter {parameter}")
            }
            Self::Operand(parameter, _) => write!(f, "parameter {parameter}"),
            Self::Variable(name) => write!(f, "the variable {}", demangle(name)),
            Self::Allocation(address) => write!(f, "the allocation at {address:#x}"),
            Self::Other(phrase) => f.write_str(phrase),
        }
    }
}

impl<'a> Region<'a> {
    pub const NONE: Self = Self { lasts: false, ..Self::global(0, 0, false, Name::Other("")) };

    const fn global(host: usize, bytes: usize, is_writable: bool, name: Name<'a>) -> Self {
        let (start, bytes) = (host as u64, bytes as u64);
        Self {
            start,
            bytes,
            host,
            base: 0,
            area: Area::Global,
            is_writable,
            lasts: true,
            name,
            blocks: None,
        }
    }

    #[inline(always)]
    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        self.bytes >= bytes && address.wrapping_sub(self.start) <= self.bytes - bytes
    }

    fn distance(&self, address: u64) -> u64 {
        address.abs_diff(address.clamp(self.start, self.start + self.bytes.saturating_sub(1)))
    }
}

/// An address that is further than this from all regions is not blamed on any.
const NEAR: u64 = 1 << 30;

pub struct Regions<'a> {
    /// In the order of their starts. Those that are only read may overlap.
    sorted: Vec<Region<'a>>,
    /// For each of those, the place of the one among it and all before it that ends last.
    furthest: Vec<usize>,
    /// The place of the region whose address each argument is, and a bit for each that is one.
    of_argument: [usize; 63],
    arguments: u64,
    launch: &'a Launch<'a>,
}

impl<'a> Regions<'a> {
    pub fn new(module: &'a Module, launch: &'a Launch, grid_workspace: usize) -> Self {
        let variables = module.variables().map(|one| {
            Region::global(one.address, one.bytes, !one.is_constant, Name::Variable(one.name))
        });
        let operands = launch.operands.iter().map(|one| Region {
            blocks: one.blocks.as_ref(),
            lasts: one.blocks.is_none(),
            ..Region::global(
                one.address,
                one.bytes,
                one.is_written,
                Name::Operand(one.parameter, one.role),
            )
        });
        let workspace = Region::global(grid_workspace, 8, true, Name::Other("the grid's barrier"));
        let sorted =
            variables.chain(operands).chain(launch.is_cooperative.then_some(workspace)).collect();
        let mut regions =
            Self { sorted, furthest: Vec::new(), of_argument: [0; 63], arguments: 0, launch };
        regions.sorted.sort_unstable_by_key(|region| region.start);
        let mut furthest = (0, 0);
        for (place, region) in regions.sorted.iter().enumerate() {
            furthest = furthest.max((region.start + region.bytes, place));
            regions.furthest.push(furthest.1);
            if let Name::Operand(_, Role::Argument(argument @ ..63)) = region.name {
                regions.of_argument[argument] = place;
                regions.arguments |= 1 << argument;
            }
        }
        regions
    }

    /// The region that an access is within, or else the one that it most likely meant.
    ///
    /// An address that was computed from the addresses of some arguments, and from no other, may not
    /// reach other arguments' arrays.
    pub fn find(&self, address: u64, bytes: u64, origins: Origins) -> Option<Region<'a>> {
        let is_traced = origins.0 & Origins::UNKNOWN.0 == 0;
        let candidates = if is_traced { origins.0 & self.arguments } else { 0 };
        let holds = |region: &&Region| region.holds(address, bytes);
        let declared = self
            .of_arguments(candidates)
            .find(holds)
            .or_else(|| self.search(address, bytes, candidates));
        if candidates != 0 || declared.filter(holds).is_some() {
            return declared.copied();
        }
        if let Some(heap) = self.launch.heap.filter(|heap| heap.holds(address as usize)) {
            let block =
                heap.find(address as usize).filter(|block| address < block.end as u64 + 16)?;
            let name = Name::Other("a block from malloc");
            return Some(Region {
                lasts: false,
                ..Region::global(block.start, block.len(), true, name)
            });
        }
        let Some(allocations) = self.launch.allocations else { return declared.copied() };
        let allocation =
            allocations(address as usize).map(|Allocation { address, host, bytes, is_written }| {
                Region {
                    start: address as u64,
                    ..Region::global(host, bytes, is_written, Name::Allocation(address))
                }
            });
        allocation.or(declared.filter(|region| region.distance(address) < 256).copied())
    }

    #[inline(always)]
    fn of_arguments(&self, mut arguments: u64) -> impl Iterator<Item = &Region<'a>> {
        std::iter::from_fn(move || {
            let place = self.of_argument.get(arguments.trailing_zeros() as usize)?;
            arguments &= arguments - 1;
            Some(&self.sorted[*place])
        })
    }

    fn search(&self, address: u64, bytes: u64, candidates: u64) -> Option<&Region<'a>> {
        let after = self.sorted.partition_point(|region| region.start <= address);
        let before = after.checked_sub(1).map(|place| &self.sorted[self.furthest[place]]);
        let may_reach = |region: &Region| {
            candidates == 0 || matches!(region.name, Name::Operand(_, Role::Unpassed))
        };
        if before.is_some_and(|region| region.holds(address, bytes) && may_reach(region)) {
            return before;
        }
        let neighbours = before.into_iter().chain(self.sorted.get(after));
        let neighbours =
            neighbours.filter(|region| candidates == 0 && region.distance(address) < NEAR);
        self.of_arguments(candidates)
            .chain(neighbours)
            .min_by_key(|region| region.distance(address))
    }
}
