package cli

import (
	"log/slog"
	"net"
	"os"
)

// announceReady logs that a long-running command is ready, and tells systemd if it is waiting to hear.
func announceReady(log *slog.Logger, details ...any) {
	log.Info("ready", details...)
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		defer conn.Close()
		_, err = conn.Write([]byte("READY=1"))
	}
	if err != nil {
		log.Warn("cannot tell the service manager that the server is ready", "error", err)
	}
}
