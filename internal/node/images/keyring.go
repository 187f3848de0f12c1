//go:build linux

package images

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Credential is a login to a registry.
type Credential struct {
	Username, Password string
	// host may have a wildcard in each part. It is for repositories that begin with prefix.
	host, prefix string
}

func (c Credential) fingerprint() string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(c.host+"\x00"+c.Username+"\x00"+c.Password)))
}

// Keyring is the credentials that a pod has.
type Keyring []Credential

// NewKeyring reads pull secrets, and skips what it cannot understand.
func NewKeyring(secrets []*corev1.Secret) Keyring {
	type logins map[string]struct{ Username, Password, Auth string }
	var keys Keyring
	for _, secret := range secrets {
		var config struct{ Auths logins }
		switch secret.Type {
		case corev1.SecretTypeDockerConfigJson:
			_ = json.Unmarshal(secret.Data[corev1.DockerConfigJsonKey], &config)
		case corev1.SecretTypeDockercfg:
			_ = json.Unmarshal(secret.Data[corev1.DockerConfigKey], &config.Auths)
		}
		for _, server := range slices.Sorted(maps.Keys(config.Auths)) {
			login := config.Auths[server]
			c := Credential{Username: login.Username, Password: login.Password}
			if pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(login.Auth, "=")); err == nil && len(pair) > 0 {
				c.Username, c.Password, _ = strings.Cut(string(pair), ":")
			}
			c.host, c.prefix, _ = strings.Cut(strings.TrimPrefix(strings.TrimPrefix(server, "https://"), "http://"), "/")
			if version, rest, _ := strings.Cut(c.prefix, "/"); version == "v1" || version == "v2" {
				c.prefix = rest
			}
			if c.host == "index.docker.io" || c.host == "registry-1.docker.io" {
				c.host = "docker.io"
			}
			keys = append(keys, c)
		}
	}
	return keys
}

// For returns the credentials that may be sent for an image, the most specific first.
func (k Keyring) For(ref string) []Credential {
	r, err := parse(ref)
	if err != nil {
		return nil
	}
	host, repo, _ := strings.Cut(repository(r), "/")
	parts := strings.NewReplacer(".", "/", ":", "/:") // so that a wildcard stays within one part
	var found []Credential
	for _, c := range k {
		if ok, _ := path.Match(parts.Replace(c.host), parts.Replace(host)); (ok || c.host == host) && strings.HasPrefix(repo, c.prefix) {
			found = append(found, c)
		}
	}
	slices.SortStableFunc(found, func(a, b Credential) int { return cmp.Compare(len(b.prefix), len(a.prefix)) })
	return found
}
