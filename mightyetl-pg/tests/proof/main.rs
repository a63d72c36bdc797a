//! Verification, repair and cutover between real servers.

mod cutover;
mod repair;
mod steps;
mod support;
mod verify;
