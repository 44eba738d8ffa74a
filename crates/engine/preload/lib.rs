//! The library that every PostgreSQL of Holdfast's preloads. `../build.rs` builds it.
//!
//! One file serves every major version, so it uses only functions and variables that they all
//! export alike, and no structure whose layout differs.
//!
//! The server leaves a function that raises an error by `longjmp`, so no value here may need a drop.

#![no_std]

mod commits;
mod tablespaces;

use core::ffi::{c_char, c_int};
use core::ptr::null;

unsafe extern "C" {
    fn GetConfigOption(name: *const c_char, missing_ok: bool, restricted: bool) -> *const c_char;
    fn atoi(text: *const c_char) -> c_int;
    safe fn abort() -> !;
}

/// What the server compares with its own build, before it lets a library run.
#[repr(C)]
struct Magic {
    length: c_int,
    version: c_int,
    most_arguments: c_int,
    most_index_keys: c_int,
    name_length: c_int,
    floats_by_value: c_int,
    vendor: [u8; 32],
    /// The library's name and version, which the block has from PostgreSQL 18 on.
    labels: [*const c_char; 2],
}

static mut MAGIC: Magic = Magic {
    length: 0,
    version: 0,
    most_arguments: 100,
    most_index_keys: 32,
    name_length: 64,
    floats_by_value: (size_of::<usize>() == 8) as c_int,
    vendor: *b"PostgreSQL\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
    labels: [c"holdfast".as_ptr(), null()],
};

/// It claims the server's own version. The agent knows on which ones that is true.
#[unsafe(no_mangle)]
extern "C" fn Pg_magic_func() -> *const Magic {
    // SAFETY: every server has this setting, and loads its libraries on its only thread.
    unsafe {
        let major = atoi(GetConfigOption(c"server_version_num".as_ptr(), false, false)) / 10_000;
        let length =
            if major >= 18 { size_of::<Magic>() } else { core::mem::offset_of!(Magic, labels) };
        MAGIC.length = length as c_int;
        MAGIC.version = major * 100;
    }
    &raw const MAGIC
}

#[unsafe(no_mangle)]
extern "C" fn _PG_init() {
    commits::install();
    tablespaces::install();
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
