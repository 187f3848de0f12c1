//go:build linux

package oci

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/profiles/apparmor"
)

var updateProfile = flag.Bool("update-profile", false, "rewrite the default AppArmor profile from its library")

// rulesOf returns a profile's lines, without comments.
func rulesOf(profile string) (rules []string) {
	for line := range strings.Lines(profile) {
		line, _, _ = strings.Cut(line, "# ")
		if line = strings.TrimSpace(line); line != "" {
			rules = append(rules, line)
		}
	}
	return rules
}

func TestTheDefaultProfileIsTheLibrarys(t *testing.T) {
	dir := t.TempDir()
	loaded := filepath.Join(dir, "loaded")
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("LOADED", loaded)
	if err := os.WriteFile(filepath.Join(dir, "apparmor_parser"), []byte("#!/bin/sh\ncat $2 >\"$LOADED\"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	rulesLoadedBy := func(install func() error) []string {
		if err := install(); err != nil {
			t.Fatal(err)
		}
		text, _ := os.ReadFile(loaded)
		return rulesOf(string(text))
	}
	want := rulesLoadedBy(func() error { return apparmor.InstallDefault(defaultProfileName) })
	if *updateProfile {
		// What depends on the machine is left to installProfile.
		fixed := slices.DeleteFunc(slices.Clone(want), func(rule string) bool { return rule[0] == '#' || rule[0] == '@' })
		own := slices.Index(fixed, "signal (send,receive) peer="+defaultProfileName+",") - 1
		text := "# Generated from github.com/moby/profiles/apparmor, under the Apache License 2.0, by `make generate`.\n" +
			strings.Join(slices.Delete(fixed, own, own+1), "\n") + "\n"
		if err := os.WriteFile("apparmor.profile", []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	got := rulesLoadedBy(installProfile)
	if got[0] != want[0] || got[1] != want[1] || !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("if the library has changed, run make generate. Got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}
