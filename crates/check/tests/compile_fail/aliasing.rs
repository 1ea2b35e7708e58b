// No operation writes what it, or another thread, also uses.

use anabranch::{Array, Grid, In, Kernel, Out, Stream};

fn copy_onto_itself(stream: &Stream, mut x: Array<i32>) {
    stream.copy(&x, &mut x).unwrap();
}

fn overlapping_views(stream: &Stream, mut x: Array<i32>) {
    let from = x.slice(0..4).unwrap();
    stream.copy(&from, &mut x.slice_mut(2..6).unwrap()).unwrap();
}

fn kernel_in_place(stream: &Stream, kernel: &Kernel<(In<i32>, Out<i32>)>, mut x: Array<i32>) {
    unsafe { stream.launch(kernel, Grid::for_len(1), (&x, &mut x)).unwrap() };
}

fn two_writing_threads(stream: &Stream, mut x: Array<i32>) {
    std::thread::scope(|scope| {
        scope.spawn(|| stream.zero(&mut x));
        scope.spawn(|| stream.zero(&mut x));
    });
}

fn view_of_a_dropped_array(stream: &Stream, x: Array<i32>) {
    let view = x.view();
    drop(x);
    stream.duplicate(&view).unwrap();
}

fn main() {}
