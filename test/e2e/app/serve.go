package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"
)

// serve answers HTTP and UDP on port 8080 with its version and host name, an
// HTTP request after 20 ms. Other paths are slower, or use the pod's network.
func serve() error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	identity := os.Getenv("VERSION") + " " + host
	udp, err := net.ListenPacket("udp", ":8080")
	if err != nil {
		return err
	}
	go func() {
		for buf := make([]byte, 1500); ; {
			if _, from, err := udp.ReadFrom(buf); err == nil {
				_, _ = udp.WriteTo([]byte(identity), from)
			}
		}
	}()

	handle := func(path string, answer func(r *http.Request, arg string) (string, error)) {
		http.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			text, err := answer(r, r.URL.RawQuery)
			if err != nil {
				text = err.Error()
			}
			_, _ = io.WriteString(w, text)
		})
	}
	handle("/", func(*http.Request, string) (string, error) {
		time.Sleep(20 * time.Millisecond)
		return identity, nil
	})
	handle("/slow", func(*http.Request, string) (string, error) {
		time.Sleep(500 * time.Millisecond)
		return identity, nil
	})
	handle("/work", func(*http.Request, string) (string, error) {
		return identity, work(4 * time.Millisecond)
	})
	http.HandleFunc("/cart", func(w http.ResponseWriter, _ *http.Request) {
		if os.Getenv("BROKEN") != "" {
			fmt.Println("there is no table named carts")
			w.WriteHeader(http.StatusInternalServerError)
		}
		_, _ = io.WriteString(w, identity)
	})
	birth := time.Now().String()
	handle("/birth", func(*http.Request, string) (string, error) { return birth, nil })
	handle("/client", func(r *http.Request, _ string) (string, error) { return r.Header.Get("X-Forwarded-For"), nil })
	handle("/get", func(_ *http.Request, url string) (string, error) { return get(url, nil, "") })
	handle("/api", func(_ *http.Request, url string) (string, error) { return getFromAPI(os.ExpandEnv(url), "") })
	handle("/scrape", func(_ *http.Request, url string) (string, error) { return getFromAPI(url, "kubernetes") })
	handle("/dial", func(_ *http.Request, address string) (string, error) { return dial(address), nil })
	handle("/udp", func(_ *http.Request, address string) (string, error) { return askUDP(address) })
	handle("/lookup", func(_ *http.Request, name string) (string, error) {
		addresses, err := net.LookupHost(name)
		slices.Sort(addresses)
		return strings.Join(addresses, " "), err
	})
	handle("/srv", func(_ *http.Request, name string) (string, error) {
		_, records, err := net.LookupSRV("", "", name)
		if err != nil {
			return "", err
		}
		return fmt.Sprint(records[0].Target, ":", records[0].Port), nil
	})
	return http.ListenAndServe(":8080", nil)
}

func get(url string, trust *tls.Config, token string) (string, error) {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	if token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	resp, err := (&http.Transport{DisableKeepAlives: true, TLSClientConfig: trust}).RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	return string(body), err
}

// getFromAPI uses the pod's service account, as client libraries do. An empty serverName means the URL's host.
func getFromAPI(url, serverName string) (string, error) {
	const dir = "/var/run/secrets/kubernetes.io/serviceaccount/"
	authority, err := os.ReadFile(dir + "ca.crt")
	if err != nil {
		return "", err
	}
	token, err := os.ReadFile(dir + "token")
	if err != nil {
		return "", err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	return get(url, &tls.Config{RootCAs: roots, ServerName: serverName}, string(token))
}

// dial says whether a TCP connection is made within a second.
func dial(address string) string {
	c, err := net.DialTimeout("tcp", address, time.Second)
	if err != nil {
		return err.Error()
	}
	_ = c.Close()
	return "connected"
}

func askUDP(address string) (string, error) {
	c, err := net.Dial("udp", address)
	if err != nil {
		return "", err
	}
	defer func() { _ = c.Close() }()
	_ = c.SetDeadline(time.Now().Add(10 * time.Second))
	if _, err := c.Write([]byte("hello")); err != nil {
		return "", err
	}
	buf := make([]byte, 1500)
	n, err := c.Read(buf)
	return string(buf[:n]), err
}
