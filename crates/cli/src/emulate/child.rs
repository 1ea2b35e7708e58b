//! Runs a child so that signals behave as if it were this process.

use std::ffi::c_int;
use std::io;
use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;

/// The signals by which a user stops a command.
pub const STOPS: [c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: a set is plain data, and both calls only write to it.
    unsafe {
        let mut set = zeroed();
        libc::sigemptyset(&mut set);
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Runs `command` to its end, and passes it the signals that this process gets. The process must have no other
/// thread, which would take them.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let others = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGCHLD];
    let (awaited, mut usual) = (set_of(STOPS.into_iter().chain(others)), set_of([]));
    // SAFETY: the sets are valid. The closure makes only system calls, which a forked child may.
    unsafe {
        // If SIGCHLD were ignored, the child's status would be lost.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut usual);
        command.pre_exec(move || {
            // SIGKILL cannot be caught, so the kernel has to pass it on.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sigprocmask(libc::SIG_SETMASK, &usual, null_mut());
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: the record is plain data. The child has not been waited for, so its number is still its own.
        unsafe {
            let mut about: libc::siginfo_t = zeroed();
            let signal = libc::sigwaitinfo(&awaited, &mut about);
            // A terminal sends its keys' signals to the child as well.
            let is_key =
                about.si_code == libc::SI_KERNEL && matches!(signal, libc::SIGINT | libc::SIGQUIT);
            if signal > 0 && signal != libc::SIGCHLD && !is_key {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}

/// Ends this process by `signal`. If that does not end it, gives the status that a shell would.
pub fn end_by(signal: c_int) -> ExitCode {
    // SAFETY: these calls take numbers and a valid set.
    unsafe {
        // A core dump of this process would replace the child's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
