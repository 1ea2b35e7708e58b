//! Matrix products and convolutions on slices.
