//! Forming communicators.

use std::path::Path;
use std::time::Duration;

use anabranch::{Communicator, CommunicatorBuilder, CommunicatorId, ErrorKind, Reduction, Result};

use super::{PATIENCE, cpu, ranks};
use crate::common::{child, device, is_child, read};

fn patient() -> CommunicatorBuilder {
    Communicator::builder().timeout(PATIENCE)
}

fn hasty() -> CommunicatorBuilder {
    Communicator::builder().timeout(Duration::from_millis(300))
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(text), "{message}");
}

fn files(folder: &Path) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_rank_that_never_joins_is_a_time_out_and_the_device_still_works() {
    ranks(1, |_| {
        let device = device();
        let id = CommunicatorId::new(&device).unwrap();
        let error = hasty().join(&device, 0, 2, &id).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PeerTimeout { rank: 0, .. }), "{error}");

        let id = CommunicatorId::from_bytes(CommunicatorId::new(&device).unwrap().as_bytes());
        let alone = patient().join(&device, 0, 1, &id.unwrap()).unwrap();
        let stream = device.streams().compute();
        let (x, mut y) = (stream.full(2, 3.0f32).unwrap(), stream.zeros(2).unwrap());
        stream.all_reduce(&alone, Reduction::Mean, &x, &mut y).unwrap();
        assert_eq!(read(&stream, &y), [3.0; 2]);
    });
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let (device, builder) = (cpu(), patient());
    let id = CommunicatorId::new(&device).unwrap();
    assert_says(builder.join(&device, 2, 2, &id), "invalid rank: it is 2");
    assert_says(builder.join(&device, 0, 0, &id), "from 1 to 65536");
    assert_says(builder.join(&device, 0, usize::MAX, &id), "from 1 to 65536");
    assert_says(builder.join_all(&[]), "from 1 to 65536");
    assert_says(patient().timeout(Duration::ZERO).join(&device, 0, 1, &id), "time-out");
    assert_says(CommunicatorId::from_bytes(&[0; 127]), "127");
    let not_the_cpus = CommunicatorId::from_bytes(&[0; 128]).unwrap();
    assert_says(builder.join(&device, 0, 1, &not_the_cpus), "same kind");
    assert!(patient().timeout(Duration::MAX).join_all(&[cpu(), cpu()]).is_ok());

    for (rank, size, text) in [(0, 2, "two devices have joined as rank 0"), (1, 3, "says")] {
        let id = CommunicatorId::new(&device).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| assert_says(builder.join(&cpu(), 0, 2, &id), text));
            assert_says(builder.join(&device, rank, size, &id), text);
        });
    }
}

#[test]
fn a_rank_alone_with_a_file_times_out_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("id");
    assert_says(hasty().join_through_file(&cpu(), 0, 3, &path), "ranks [1, 2] to ask");
    assert_says(hasty().join_through_file(&cpu(), 1, 3, &path), "rank 0 to answer");
    assert_eq!(files(folder.path()), 0);
}

#[test]
fn someone_elses_file_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    std::fs::write(&path, "precious").unwrap();
    for rank in 0..2 {
        assert_says(patient().join_through_file(&cpu(), rank, 2, &path), "holds something else");
        assert_says(patient().join_through_file(&cpu(), rank, 2, folder.path()), "something else");
        let nowhere = folder.path().join("missing/id");
        assert_says(patient().join_through_file(&cpu(), rank, 2, nowhere), "missing/id");
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), "precious");
}

/// The earlier run is killed once ranks 0 and 1 of 3 have written their files.
#[test]
fn files_from_a_killed_run_do_no_harm() {
    if is_child() {
        let path = std::env::var("SUITE_FILE").unwrap();
        let rank = std::env::var("RANK").unwrap().parse().unwrap();
        return drop(patient().join_through_file(&cpu(), rank, 3, path));
    }
    for first in 0..2 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("id");
        for (rank, name) in [("1", "id.1"), ("0", "id")] {
            let mut command = child();
            command.env("SUITE_FILE", &path).env("RANK", rank).stdout(std::process::Stdio::null());
            let mut earlier = command.spawn().unwrap();
            let request = std::fs::read(folder.path().join("id.1")).unwrap_or_default();
            let nonce = &request[request.len().saturating_sub(16)..];
            let written =
                |bytes: Vec<u8>| nonce.is_empty() || bytes.windows(16).any(|w| w == nonce);
            while !std::fs::read(folder.path().join(name)).is_ok_and(written) {
                assert!(earlier.try_wait().unwrap().is_none());
                std::thread::sleep(Duration::from_millis(1));
            }
            earlier.kill().unwrap();
            earlier.wait().unwrap();
        }
        assert_eq!(files(folder.path()), 2);
        std::thread::scope(|scope| {
            for rank in [first, 1 - first] {
                let path = &path;
                scope.spawn(move || patient().join_through_file(&cpu(), rank, 2, path).unwrap());
                std::thread::sleep(Duration::from_millis(30));
            }
        });
        assert_eq!(files(folder.path()), 0);
    }
}

#[test]
fn a_cpu_id_from_another_process_is_refused() {
    if is_child() {
        let bytes = std::fs::read(std::env::var("SUITE_FILE").unwrap()).unwrap();
        let id = CommunicatorId::from_bytes(&bytes).unwrap();
        return assert_says(patient().join(&cpu(), 1, 2, &id), "another process");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, CommunicatorId::new(&cpu()).unwrap().as_bytes()).unwrap();
    let output = child().env("SUITE_FILE", file.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
}
