// The host touches pinned memory only through a guard, and queued work borrows nothing of the host's.

use std::sync::Mutex;

use anabranch::{PinnedArray, Stream};

fn write_while_the_host_reads(stream: &Stream, mut pinned: PinnedArray<i32>) -> i32 {
    let guard = pinned.read().unwrap();
    stream.zero(&mut pinned).unwrap();
    guard[0]
}

fn read_while_the_host_writes(stream: &Stream, mut pinned: PinnedArray<i32>) {
    let mut guard = pinned.write().unwrap();
    stream.duplicate(&pinned).unwrap();
    guard[0] = 1;
}

fn slice_outlives_its_guard(pinned: PinnedArray<i32>) -> i32 {
    let guard = pinned.read().unwrap();
    let values = &guard[..];
    drop(guard);
    values[0]
}

fn function_borrows_the_stack(stream: &Stream, mut pinned: PinnedArray<i32>) {
    let value = 1;
    stream.host_function("set", &mut pinned, |values| values[0] = value).unwrap();
}

fn function_keeps_its_slice(stream: &Stream, pinned: PinnedArray<i32>) {
    static KEPT: Mutex<&[i32]> = Mutex::new(&[]);
    stream.host_function("keep", &pinned, |values| *KEPT.lock().unwrap() = values).unwrap();
}

fn main() {}
