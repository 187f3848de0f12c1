package datadir

import (
	"path/filepath"
	"testing"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
)

func TestReleasedFormats(t *testing.T) {
	d := Dir("data")
	formats := map[string]any{"Membership": new(Membership)}
	for name, path := range map[string]string{
		"MembershipFile": d.MembershipFile(), "Mirror": d.Mirror(), "nameFile": d.nameFile(), "History": d.History(),
	} {
		formats[name] = filepath.ToSlash(path)
	}
	formattest.Check(t, formats)
}
