//! Runs small kernels that are written in PTX.

mod common;
mod control;
mod declarations;
mod faults;
mod fuzz;
mod generated;
mod instructions;
mod loading;
mod races;
mod unset;
