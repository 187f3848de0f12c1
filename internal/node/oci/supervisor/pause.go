//go:build linux

package supervisor

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// pause never returns. With SIGCHLD ignored the kernel reaps the orphans that
// it inherits. The system call is made by hand because importing os/signal
// would delay this package's init until most others have run.
func pause() {
	const sigsetSize = 8
	ignore := [8]uintptr{1} // a struct sigaction whose handler is SIG_IGN
	for _, sig := range []unix.Signal{unix.SIGCHLD, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM} {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&ignore)), 0, sigsetSize, 0, 0)
	}
	for {
		time.Sleep(1 << 62)
	}
}
