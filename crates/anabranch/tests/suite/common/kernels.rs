//! Small kernels with a body for each device.

use anabranch::{AsView, AsViewMut, Device, Grid, In, Kernel, Out, Result, Stream};

const SOURCE: &str = r#"
extern "C" __global__ void plus(const int* x, int* y, int amount, size_t n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + amount;
}
extern "C" __global__ void total(const int* x, int* sum, size_t n) {
    int mine = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        mine += x[i];
    atomicAdd(sum, mine);
}"#;

pub struct Kernels {
    plus: Kernel<(In<i32>, Out<i32>, i32, usize)>,
    total: Kernel<(In<i32>, Out<i32>, usize)>,
}

impl Kernels {
    pub fn load(device: &Device) -> Self {
        let plus = device.kernel::<(In<i32>, Out<i32>, i32, usize)>("plus").cuda(SOURCE);
        let plus =
            plus.cpu(|(x, y, amount, _)| y.iter_mut().zip(x).for_each(|(y, x)| *y = x + amount));
        let total = device.kernel::<(In<i32>, Out<i32>, usize)>("total").cuda(SOURCE);
        let total =
            total.cpu(|(x, sum, _)| sum[0] = x.iter().fold(sum[0], |a, &b| a.wrapping_add(b)));
        Self { plus: plus.load().unwrap(), total: total.load().unwrap() }
    }

    /// `y = x + amount`.
    #[track_caller]
    pub fn plus(
        &self,
        stream: &Stream,
        x: &impl AsView<i32>,
        y: &mut impl AsViewMut<i32>,
        amount: i32,
    ) -> Result<()> {
        let len = x.as_view().len();
        assert_eq!(y.as_view().len(), len);
        // SAFETY: the kernel reads `len` elements of `x`, and writes as many of `y`.
        unsafe { stream.launch(&self.plus, Grid::for_len(len), (x, y, amount, len)) }
    }

    /// Adds all of `x` to the one element of `sum`.
    #[track_caller]
    pub fn total(
        &self,
        stream: &Stream,
        x: &impl AsView<i32>,
        sum: &mut impl AsViewMut<i32>,
    ) -> Result<()> {
        assert_eq!(sum.as_view().len(), 1);
        let len = x.as_view().len();
        let grid = Grid::for_len(len.clamp(1, 1 << 17));
        // SAFETY: the kernel reads `len` elements of `x`, and adds to `sum[0]` atomically.
        unsafe { stream.launch(&self.total, grid, (x, sum, len)) }
    }
}
