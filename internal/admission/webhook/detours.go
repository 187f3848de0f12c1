package webhook

import (
	"fmt"
	"net/netip"
	"net/url"
	"strings"
)

// Detours are a test's changes to where webhooks are called. The zero value has none.
type Detours struct {
	// Services holds, by NAMESPACE/NAME, the URL of a server on loopback that stands in for a Service.
	// Its certificate is not checked, since it cannot have the one that a chart made.
	Services map[string]string
	// Skipped names admission webhooks, or whole configurations of them, that allow everything.
	Skipped []string
}

// Check says what is wrong with the detours.
func (d Detours) Check() error {
	for service, address := range d.Services {
		if namespace, name, _ := strings.Cut(service, "/"); namespace == "" || name == "" {
			return fmt.Errorf("name a webhook's Service as NAMESPACE/NAME, and not %q", service)
		}
		if u, err := url.Parse(address); err != nil || u.Scheme != "http" && u.Scheme != "https" || !isLoopback(u.Hostname()) {
			return fmt.Errorf("the server for %s must have a URL on loopback, such as https://127.0.0.1:9443, and not %q", service, address)
		}
	}
	return nil
}

func isLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && address.IsLoopback()
}
