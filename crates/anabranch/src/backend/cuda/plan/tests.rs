//! Runs the kernels of plans on the PTX machine, with all its checks. The CPU's own routines stand in for the libraries.

mod tensor_cores;

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use anabranch_ptx::{Launch, Mark, Marks, Module, Operand, Role};
use fastrand::Rng;

use super::kernels::{Kernel, MODULES, Runner};
use super::plain;
use super::sample::{GUARD, Sample};
use super::stages::{Route, Stages};
use crate::backend::library::{B, KEY_LENS, OUT, PAGE_TABLE, PlanArguments, QUERY_LENS};
use crate::backend::random_problems::{attending, attention_shape, make_up_sequences, problem};
use crate::backend::{Problem, Work, cpu};
use crate::base::error::Outcome;
use crate::base::grid::Grid;
use crate::base::memory::{slice, slice_mut};
use crate::base::shape::AttentionShape;
use crate::base::shape::ElementKind::{Bf16, E4m3, E5m2, F16, F32, I8, I32};

const WORKSPACE: usize = 256 << 10;

static KERNELS: LazyLock<[Vec<anabranch_ptx::Kernel>; 2]> = LazyLock::new(|| {
    MODULES.map(|source| {
        let module = Arc::new(Module::parse(source.ptx.into()).unwrap());
        source.kernels.iter().map(|name| module.kernel(name).unwrap()).collect()
    })
});

/// A sample and a workspace in the host's memory, which is all that the kernels can touch.
struct Machine {
    sample: Sample,
    workspace: usize,
    memory: Operand<'static>,
    marks: Marks,
    _owner: Vec<u8>,
}

impl Runner for Machine {
    unsafe fn launch(&self, kernel: Kernel, grid: &Grid, parameters: &[*const c_void]) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.run(&KERNELS[kernel.place().0][kernel.place().1], grid, parameters) };
        Ok(())
    }

    unsafe fn set_bytes(&self, to: usize, bytes: usize, value: u8) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { slice_mut(to, bytes) }.fill(value);
        self.marks.mark(to..to + bytes, Mark::SET);
        Ok(())
    }
}

impl Machine {
    /// # Safety
    /// Each pointer is to a value of the size of its parameter.
    unsafe fn run(
        &self,
        kernel: &anabranch_ptx::Kernel,
        grid: &Grid,
        parameters: &[*const c_void],
    ) {
        // SAFETY: the caller's promise.
        let bytes =
            |(at, len): (&*const c_void, _)| unsafe { std::slice::from_raw_parts(at.cast(), len) };
        let launch = Launch {
            blocks: grid.blocks().map(|count| count as u32),
            threads: grid.threads().map(|count| count as u32),
            shared_bytes: grid.shared_bytes(),
            arguments: &Vec::from_iter(parameters.iter().zip(kernel.parameter_sizes()).map(bytes)),
            operands: &[self.memory],
            finds_races: true,
            marks: Some(&self.marks),
            shuffle: Some(1),
            ..Launch::default()
        };
        // SAFETY: nothing else uses the memory meanwhile.
        if let Err(fault) = unsafe { kernel.run(&launch) } {
            panic!("{fault}");
        }
    }

    fn new(problem: &Problem) -> Self {
        let bytes = Sample::bytes(problem) + WORKSPACE + GUARD;
        let mut owner = vec![0; bytes + 256];
        let address = owner.as_mut_ptr().expose_provenance().next_multiple_of(256);
        let memory = Operand {
            address,
            bytes,
            is_written: true,
            parameter: 0,
            role: Role::Unpassed,
            blocks: None,
        };
        let (sample, workspace) = (Sample::new(problem, address), address + Sample::bytes(problem));
        let machine = Self { sample, workspace, memory, marks: Marks::default(), _owner: owner };
        // SAFETY: the memory is the machine's.
        unsafe { machine.sample.prepare(&machine) }.unwrap();
        machine
    }

    fn arguments(&self) -> PlanArguments {
        PlanArguments { workspace: self.workspace, ..self.sample.arguments }
    }

    /// Whether a probe passes what `execute` does, in a workspace that starts unset.
    fn passes(&self, execute: impl Fn(&PlanArguments) -> Outcome) -> bool {
        let workspace = self.workspace..self.workspace + WORKSPACE;
        let execute = || {
            self.marks.mark(workspace.clone(), Mark::UNSET);
            execute(&self.arguments())?;
            let sample = self.memory.address..self.workspace;
            let computed = self.marks.first_unset(sample, true);
            assert_eq!(computed.map(|(_, mark)| self.marks.origin(mark)), None);
            Ok(())
        };
        // SAFETY: the memory is the machine's.
        unsafe {
            self.sample.judge(self, workspace.clone(), execute).unwrap();
            slice::<u32>(self.sample.verdict, 1) == [0]
        }
    }
}

fn on_cpu(problem: &Problem, arguments: &PlanArguments) -> Outcome {
    // SAFETY: each test gives the operands of the problem, in memory that nothing else uses.
    unsafe { cpu::library::solve(problem, arguments) };
    Ok(())
}

#[test]
fn each_route_of_each_type_agrees_with_the_cpu_and_a_probe_sees_a_mistake() {
    let kinds = [[F32; 3], [F16; 3], [Bf16; 3], [F16, F16, F32], [Bf16, Bf16, F32], [I8, I8, I32]];
    let fp8 = [[E4m3, E4m3, Bf16], [E4m3, E5m2, F32], [E5m2, E4m3, F16], [E5m2, E5m2, F32]];
    let mut rng = Rng::with_seed(1);
    for kinds in kinds.into_iter().chain(fp8).cycle().take(100) {
        let problem = &problem(&mut rng, kinds);
        let machine = Machine::new(problem);
        // SAFETY: the operands and the workspace are the machine's.
        unsafe {
            assert!(machine.passes(|arguments| on_cpu(problem, arguments)), "{problem:?}");
            assert!(
                machine.passes(|arguments| plain::solve(&machine, problem, arguments)),
                "{problem:?}"
            );
            // The CPU has no convolution with mixed types.
            let is_possible = |stages: &Stages| {
                matches!(problem.work, Work::Matmul(_))
                    || stages.inner.kind == stages.inner.result_kind
            };
            for route in [Route::Fused, Route::Apart, Route::Widened] {
                let Some(stages) = Stages::new(problem, route, [16; _]).filter(is_possible) else {
                    continue;
                };
                let library = |inner: &PlanArguments| {
                    let bytes = stages.inner.lens()[OUT] * stages.inner.result_kind.size();
                    machine.marks.mark(inner.at[OUT]..inner.at[OUT] + bytes, Mark::SET);
                    on_cpu(&stages.inner, inner)
                };
                let execute = |arguments: &_| stages.execute(&machine, problem, arguments, library);
                assert!(machine.passes(execute), "{route:?} {problem:?}");
            }
            let size = problem.result_kind.size();
            // The first has a wrong exponent, and the second lies just before the result.
            for place in [size as isize - 1, -1] {
                assert!(!machine.passes(|arguments| {
                    on_cpu(problem, arguments)?;
                    slice_mut::<u8>(arguments.at[OUT].wrapping_add_signed(place), 1)[0] = 0x55;
                    Ok(())
                }));
            }
        }
    }
}

#[test]
fn attention_agrees_with_the_cpu_and_a_probe_sees_a_wrong_key() {
    let mut rng = Rng::with_seed(2);
    for kind in [F32, F16, Bf16].into_iter().cycle().take(60) {
        let shape = attention_shape(&mut rng);
        let problem = &attending(shape, kind);
        let machine = Machine::new(problem);
        make_up_sequences(&shape, &machine.arguments(), &mut rng);
        // SAFETY: the operands and the workspace are the machine's.
        unsafe {
            assert!(machine.passes(|arguments| on_cpu(problem, arguments)), "{shape:?}");
            assert!(
                machine.passes(|arguments| plain::solve(&machine, problem, arguments)),
                "{shape:?}"
            );
        }
        assert!(!machine.passes(|arguments| {
            let mut swapped = *arguments;
            swapped.at.swap(B, crate::backend::library::VALUES);
            on_cpu(problem, &swapped)
        }));
    }
}

#[test]
fn a_sequence_that_is_out_of_range_is_nan_on_each_route_and_spares_the_others() {
    let shape = AttentionShape {
        batch: 5,
        queries: 2,
        keys: 8,
        heads: 1,
        key_heads: 1,
        dim: 8,
        causal: true,
        window: 0,
        is_packed: false,
        has_query_lens: true,
        has_key_lens: true,
        page_len: 4,
        pages: 3,
    };
    let problem = &attending(shape, F32);
    let machine = Machine::new(problem);
    let arguments = &machine.arguments();
    // SAFETY: the operands and the workspace are the machine's.
    unsafe {
        slice_mut(arguments.at[QUERY_LENS], 5).copy_from_slice(&[3, 2, 2, 2, 2u32]);
        slice_mut(arguments.at[KEY_LENS], 5).copy_from_slice(&[8, u32::MAX, 5, 4, 1]);
        slice_mut(arguments.at[PAGE_TABLE], 10).copy_from_slice(&[
            0,
            1,
            0,
            1,
            0,
            3,
            2,
            u32::MAX,
            1,
            9u32,
        ]);
        for route in 0..2 {
            slice_mut(arguments.at[OUT], 80).fill(0f32);
            match route {
                0 => on_cpu(problem, arguments),
                _ => plain::solve(&machine, problem, arguments),
            }
            .unwrap();
            let out = slice::<f32>(arguments.at[OUT], 80);
            assert!(out[..48].iter().all(|x| x.is_nan()), "{route}");
            assert!(out[48..64].iter().chain(&out[72..]).all(|x| x.is_normal()), "{route}");
            assert_eq!(out[64..72], [0.0; 8]);
        }
    }
}
