//go:build linux

package supervisor

import (
	"testing"
	"time"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
)

func TestReleasedFormats(t *testing.T) {
	at := time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)
	log := Record{Time: at, Stream: Stdout, Partial: true, Text: []byte("two ")}.appendTo(nil)
	log = Record{Time: at, Stream: Stderr, Text: []byte("words")}.appendTo(log)
	formattest.Check(t, map[string]any{
		"request": new(request), "reply": new(reply), "input": new(input), "State": new(State),
		"opWatch": opWatch, "opStart": opStart, "opAdopt": opAdopt, "opSignal": opSignal, "opAttach": opAttach,
		"ErrNeverStarted": ErrNeverStarted.Error(), "log": string(log), "SegmentPath": SegmentPath("dir", 7),
		"socketName": socketName, "stateFile": stateFile, "PIDFile": PIDFile, "ConsoleSocket": ConsoleSocket, "RuntimeLog": RuntimeLog,
	})
}
