//! Networks written on the public API of [`anabranch`].
