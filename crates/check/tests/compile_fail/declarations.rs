// What is written must be given by `&mut`, and a launch must fit its kernel and be vouched for.

use anabranch::{Array, Device, Grid, In, Kernel, Out, Stream};

fn write_through_a_shared_view(stream: &Stream, x: Array<i32>) {
    let _ = stream.zero::<i32>(&mut x.view());
}

fn output_given_as_input(stream: &Stream, kernel: &Kernel<(Out<i32>,)>, x: Array<i32>) {
    let _ = unsafe { stream.launch(kernel, Grid::for_len(1), (&x,)) };
}

fn body_writes_its_input(device: &Device) {
    let _ = device.kernel::<(In<i32>,)>("write").cpu(|(x,)| x[0] = 1);
}

fn launch_without_a_promise(stream: &Stream, kernel: &Kernel<()>) {
    let _ = stream.launch(kernel, Grid::for_len(1), ());
}

fn main() {}
