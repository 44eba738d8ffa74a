//! Makes the folder of a new tablespace just before replay needs it. A replica dies without it.
//!
//! Every `unsafe` block here runs on the only thread of a server's process.

use core::ffi::{CStr, c_char, c_int, c_void};

type Record = *mut c_void;
type Redo = unsafe extern "C" fn(Record);

/// The start of the server's `StringInfoData`.
#[repr(C)]
struct Text {
    data: *mut c_char,
}

unsafe extern "C" {
    /// The start of the table of functions for each kind of record. Tablespaces are the sixth kind,
    /// and each has eight pointers.
    static mut RmgrTable: [*const c_void; 64];

    fn makeStringInfo() -> *mut Text;
    fn pfree(memory: *mut c_void);
    fn pg_mkdir_p(path: *mut c_char, mode: c_int) -> c_int;
    fn tblspc_desc(text: *mut Text, record: Record);
    fn tblspc_redo(record: Record);
}

pub fn install() {
    let table = &raw mut RmgrTable;
    for entry in unsafe { &mut *table } {
        if *entry == tblspc_redo as Redo as *const c_void {
            *entry = redo as Redo as *const c_void;
        }
    }
}

unsafe extern "C" fn redo(record: Record) {
    unsafe {
        // A creation is described as `OID "PATH"`, and a drop as `OID`.
        let text = makeStringInfo();
        tblspc_desc(text, record);
        let data = (*text).data;
        let description = CStr::from_ptr(data).to_bytes();
        let (slash, length) =
            (description.iter().position(|byte| *byte == b'/'), description.len());
        if let Some(slash) = slash {
            data.add(length - 1).write(0);
            // If this fails, the server names the folder that it lacks.
            pg_mkdir_p(data.add(slash), 0o700);
        }
        pfree(data.cast());
        pfree(text.cast());
        tblspc_redo(record);
    }
}
