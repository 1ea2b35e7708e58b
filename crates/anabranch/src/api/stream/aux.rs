//! Auxiliary streams, which leave a stream and rejoin it further down.

use std::ops::Deref;

use super::Stream;
use crate::base::error::{Call, Outcome, Result};

/// A stream that started after its primary's earlier work, and that the primary waits for once this
/// guard is dropped. See [`Stream::aux`].
///
/// Arrays are ordered whether or not the join happens, so forgetting the guard is harmless.
#[derive(Debug)]
#[must_use = "dropping the guard joins at once"]
pub struct AuxStream {
    stream: Stream,
    /// `None` once joined, or if there was no fork.
    primary: Option<Stream>,
    call: Call,
}

impl Stream {
    /// Forks a stream, with its own library handles, from a pool. Neither this nor the join blocks.
    ///
    /// Several may be alive at once, and each may fork again. With one
    /// [worker stream](crate::Config::worker_streams), and on a capturing stream, it is this stream itself.
    #[track_caller]
    pub fn aux(&self) -> Result<AuxStream> {
        self.enter("aux", |call| {
            if self.device().config().worker_streams == 1 || self.core.is_capturing() {
                return Ok(AuxStream { stream: self.clone(), primary: None, call });
            }
            let stream = Stream { core: self.core.auxiliary()? };
            stream.join(call, self)?;
            Ok(AuxStream { stream, primary: Some(self.clone()), call })
        })
    }

    /// Runs `body` with an auxiliary stream and joins it, even if `body` fails. The error is that
    /// of the fork, of `body` or of the join, whichever came first.
    #[track_caller]
    pub fn with_aux<R>(&self, body: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        let aux = self.aux()?;
        let result = body(&aux);
        let joined = aux.join();
        result.and_then(|value| joined.map(|()| value))
    }
}

impl AuxStream {
    /// Joins now, and returns the error that dropping would only log.
    #[track_caller]
    pub fn join(mut self) -> Result<()> {
        Call::run("AuxStream::join", |call| self.rejoin(call))
    }

    fn rejoin(&mut self, call: Call) -> Outcome {
        let Some(primary) = self.primary.take() else { return Ok(()) };
        primary.core.device().check_usable().and_then(|()| primary.join(call, &self.stream))
    }
}

impl Deref for AuxStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for AuxStream {
    fn drop(&mut self) {
        if let Err(cause) = self.rejoin(self.call) {
            log::warn!("an auxiliary stream was not joined: {}", self.call.blame(cause));
        }
    }
}
