//! Verification, repair and cutover between real servers.

mod cutover;
mod repair;
mod support;
mod verify;
