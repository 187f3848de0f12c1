//go:build linux

package oci

import (
	"bytes"
	"cmp"
	"errors"
	"log/slog"
	"os"
	"sync"

	corev1 "k8s.io/api/core/v1"
)

// defaultProfileName is that under which Docker's default AppArmor profile is loaded.
const defaultProfileName = "wherry-default"

var errNoAppArmor = errors.New("AppArmor is not enabled on the host")

// appArmorEnabled is false in a container that cannot see the kernel's profiles.
func appArmorEnabled() bool {
	enabled, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	_, err := os.Stat("/sys/kernel/security/apparmor")
	return bytes.HasPrefix(enabled, []byte("Y")) && err == nil
}

// defaultProfile loads the default AppArmor profile when a container needs it.
type defaultProfile struct {
	loading sync.Mutex
	warning sync.Once
}

// load asks the kernel each time, since aa-remove-unknown unloads a profile that has no file.
func (p *defaultProfile) load(log *slog.Logger) error {
	if !appArmorEnabled() {
		return errNoAppArmor
	}
	p.loading.Lock()
	defer p.loading.Unlock()
	loaded, err := profileIsLoaded()
	if err == nil && !loaded {
		err = installProfile()
	}
	if err != nil {
		p.warning.Do(func() {
			log.Warn("containers run without the default AppArmor profile; apparmor_parser, of the package apparmor, loads it",
				"error", err)
		})
	}
	return err
}

// appArmor refuses a container only if it names a profile. One that names none gets the default where there is one.
func (b *bundle) appArmor() error {
	asked := cmp.Or(b.security.AppArmorProfile, b.podSecurity.AppArmorProfile)
	switch {
	case asked != nil && asked.LocalhostProfile != nil:
		if !appArmorEnabled() {
			return refuse("Cannot enforce AppArmor: %w", errNoAppArmor)
		}
		b.spec.Process.ApparmorProfile = *asked.LocalhostProfile
	case b.privileged || asked != nil && asked.Type == corev1.AppArmorProfileTypeUnconfined:
	default:
		err := b.defaultProfile.load(b.cfg.Log)
		if err == nil {
			b.spec.Process.ApparmorProfile = defaultProfileName
		} else if asked != nil {
			return refuse("Cannot enforce AppArmor: %w", err)
		}
	}
	return nil
}
