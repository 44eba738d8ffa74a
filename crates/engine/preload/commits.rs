//! Keeps a commit waiting until the quorum has it.
//!
//! PostgreSQL gives that wait up when the query is cancelled or its backend is ended, and then makes
//! the commit visible, and in the first case reports success. Both come as signals, time-outs
//! included, so those are blocked for the time of the commit.
//!
//! Every `unsafe` block here runs on the only thread of a server's process, inside its callbacks.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::ptr::null_mut;

type Pointer = *mut c_void;
type Utility =
    unsafe extern "C" fn(Pointer, Pointer, bool, c_int, Pointer, Pointer, Pointer, Pointer);
/// `sigset_t`, in glibc and in musl.
type Signals = [c_ulong; 128 / size_of::<c_ulong>()];

unsafe extern "C" {
    static mut ActivePortal: Pointer;
    static mut InterruptPending: c_int;
    static mut IsUnderPostmaster: bool;
    static mut ProcessUtility_hook: Option<Utility>;
    static mut QueryCancelPending: c_int;

    fn CreateCommandTag(statement: Pointer) -> c_int;
    fn GetCommandTagName(tag: c_int) -> *const c_char;
    fn GetTopTransactionIdIfAny() -> u32;
    fn PostmasterIsAliveInternal() -> bool;
    fn ProcessInterrupts();
    fn RegisterXactCallback(callback: extern "C" fn(c_int, Pointer), argument: Pointer);
    fn proc_exit(code: c_int) -> !;
    fn sigprocmask(how: c_int, signals: *const Signals, before: *mut Signals) -> c_int;
    fn standard_ProcessUtility(
        statement: Pointer,
        text: Pointer,
        is_shared: bool,
        context: c_int,
        parameters: Pointer,
        environment: Pointer,
        receiver: Pointer,
        completion: Pointer,
    );
}

// Of the server's `XactEvent`.
const COMMIT: c_int = 0;
const ABORT: c_int = 2;
const PREPARE: c_int = 4;
const PRE_COMMIT: c_int = 5;
const PRE_PREPARE: c_int = 7;

const SIG_BLOCK: c_int = 0;
const SIG_UNBLOCK: c_int = 1;
static INTERRUPTS: Signals = {
    let (mut signals, sigint, sigterm) = ([0; _], 2, 15);
    signals[0] = 1 << (sigint - 1) | 1 << (sigterm - 1);
    signals
};

static mut IS_HOLDING: bool = false;
static mut NEXT_UTILITY: Utility = standard_ProcessUtility;

pub fn install() {
    unsafe {
        RegisterXactCallback(on_transaction, null_mut());
        NEXT_UTILITY = ProcessUtility_hook.unwrap_or(standard_ProcessUtility);
        ProcessUtility_hook = Some(on_utility);
    }
}

extern "C" fn on_transaction(event: c_int, _: Pointer) {
    unsafe {
        match event {
            // The postmaster's death ends every wait too. Whoever has seen one of those commits
            // since, such as a retry that found its row, must not report success.
            PRE_COMMIT if IsUnderPostmaster && !PostmasterIsAliveInternal() => proc_exit(1),
            PRE_COMMIT if GetTopTransactionIdIfAny() != 0 => hold(),
            PRE_PREPARE => hold(),
            // A procedure, or a command that commits as it goes, has more to do that can be cancelled.
            COMMIT | PREPARE => release(ActivePortal.is_null()),
            ABORT => release(false),
            _ => {}
        }
    }
}

/// The second phase of a commit waits for the quorum too, but calls no callback.
unsafe extern "C" fn on_utility(
    statement: Pointer,
    text: Pointer,
    is_shared: bool,
    context: c_int,
    parameters: Pointer,
    environment: Pointer,
    receiver: Pointer,
    completion: Pointer,
) {
    unsafe {
        let command = CStr::from_ptr(GetCommandTagName(CreateCommandTag(statement)));
        let waits = command == c"COMMIT PREPARED" || command == c"ROLLBACK PREPARED";
        if waits {
            hold();
        }
        let next = NEXT_UTILITY;
        next(statement, text, is_shared, context, parameters, environment, receiver, completion);
        if waits {
            release(true);
        }
    }
}

/// After an error, the server unblocks the signals by itself.
fn hold() {
    unsafe {
        sigprocmask(SIG_BLOCK, &INTERRUPTS, null_mut());
        IS_HOLDING = true;
        // One that came just before would end the wait. It is still in time to abort.
        if (&raw const InterruptPending).read_volatile() != 0 {
            ProcessInterrupts();
        }
    }
}

/// Once the statement `is_done`, a cancel is dropped: its error would deny a commit that took place.
fn release(is_done: bool) {
    unsafe {
        if IS_HOLDING {
            IS_HOLDING = false;
            sigprocmask(SIG_UNBLOCK, &INTERRUPTS, null_mut());
            if is_done {
                (&raw mut QueryCancelPending).write_volatile(0);
            }
        }
    }
}
