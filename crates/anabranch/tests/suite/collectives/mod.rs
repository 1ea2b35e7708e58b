//! Collectives. On the CPU ranks are threads. On a GPU they are processes that share it, on loopback.

mod failures;
mod joining;
mod results;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anabranch::{Communicator, DeviceSelector};

use crate::common::{child, config, cpu, device, is_child};

/// Longer than any passing test takes, even under compute-sanitizer.
const PATIENCE: Duration = Duration::from_secs(180);

fn on_gpu() -> bool {
    config().device != DeviceSelector::Cpu
}

struct Rank {
    rank: usize,
    size: usize,
    folder: PathBuf,
}

impl Rank {
    /// Joins the others on a fresh device.
    fn join(&self) -> Communicator {
        let builder = Communicator::builder().timeout(PATIENCE);
        builder.join_through_file(&device(), self.rank, self.size, self.folder.join("id")).unwrap()
    }

    /// Waits until all ranks have come here, without a communicator.
    fn meet(&self, place: &str) {
        let (note, start) = (|rank| self.folder.join(format!("{place}-{rank}")), Instant::now());
        File::create(note(self.rank)).unwrap();
        while !(0..self.size).all(|rank| note(rank).exists()) {
            assert!(start.elapsed() < PATIENCE, "a rank never came to {place:?}");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Runs `body` once for each rank. A test may call this only once.
fn ranks(size: usize, body: impl Fn(&Rank) + Sync) {
    if is_child() {
        let variable = |name| std::env::var(name).unwrap();
        let (rank, folder) = (variable("RANK").parse().unwrap(), variable("SUITE_FOLDER").into());
        return body(&Rank { rank, size, folder });
    }
    let folder = tempfile::tempdir().unwrap();
    if on_gpu() {
        return in_processes(size, folder.path());
    }
    std::thread::scope(|scope| {
        for rank in 0..size {
            let (body, folder) = (&body, folder.path().to_owned());
            scope.spawn(move || body(&Rank { rank, size, folder }));
        }
    });
}

fn in_processes(size: usize, folder: &Path) {
    let log = |rank| folder.join(format!("log-{rank}"));
    let start = |rank: usize| {
        let output = File::create(log(rank)).unwrap();
        let mut command = child();
        command.env("RANK", rank.to_string()).env("SUITE_FOLDER", folder);
        // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        command.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_DEBUG", "WARN");
        command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
        command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap()
    };
    let (mut children, since) = ((0..size).map(start).collect::<Vec<_>>(), Instant::now());
    while since.elapsed() < PATIENCE {
        let ended: Vec<_> = children.iter_mut().filter_map(|one| one.try_wait().unwrap()).collect();
        if ended.len() == size || ended.iter().any(|status| !status.success()) {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let (mut passed, mut report) = (true, format!("after {:?}:\n", since.elapsed()));
    for (rank, mut child) in children.into_iter().enumerate() {
        child.kill().unwrap();
        let (status, text) = (child.wait().unwrap(), std::fs::read_to_string(log(rank)).unwrap());
        passed &= status.success() && text.contains("running 1 test");
        report += &format!("rank {rank}, {status}:\n{text}\n");
    }
    assert!(passed, "{report}");
}
