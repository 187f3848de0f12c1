//go:build linux && browser

package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"testing"
)

// A browser is a headless Chromium, driven through ChromeDriver.
type browser struct {
	t       testing.TB
	session string // its URL
}

type fields = map[string]any

// The keys of WebDriver that are no characters.
const keyEnter, keyEscape, keyLeft, keyTab = "\uE007", "\uE00C", "\uE012", "\uE004"

func startBrowser(t testing.TB) *browser {
	const address = "http://127.0.0.1:9515"
	driver := exec.Command("chromedriver", "--port=9515")
	driver.Env = append(os.Environ(), "HOME="+t.TempDir())
	if err := driver.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = driver.Process.Kill(), driver.Wait() })
	awaitAnswer(t, address+"/status", "", `"ready":true`)
	b := &browser{t, address}
	var opened struct{ SessionID string }
	// These tests run as root, for which Chromium has no sandbox of its own.
	args := []string{"--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"}
	b.do("/session", fields{"capabilities": fields{"alwaysMatch": fields{
		"goog:chromeOptions": fields{"args": args}, "goog:loggingPrefs": fields{"browser": "SEVERE"},
	}}}, &opened)
	b.session += "/session/" + opened.SessionID
	t.Cleanup(func() { _, _ = request(http.MethodDelete, b.session, "", "") })
	return b
}

// do posts a command, and decodes its value into answer unless that is nil.
func (b *browser) do(path string, command fields, answer any) {
	b.t.Helper()
	body, _ := json.Marshal(command)
	resp, err := (&http.Client{Timeout: patience}).Post(b.session+path, "application/json", bytes.NewReader(body))
	if err != nil {
		b.t.Fatal(err)
	}
	defer resp.Body.Close()
	var result struct{ Value json.RawMessage }
	if err = json.NewDecoder(resp.Body).Decode(&result); resp.StatusCode != http.StatusOK {
		err = errors.New(string(result.Value))
	} else if err == nil && answer != nil {
		err = json.Unmarshal(result.Value, answer)
	}
	if err != nil {
		b.t.Fatalf("%s: %v", path, err)
	}
}

func (b *browser) devTools(method string, parameters fields, answer any) {
	b.t.Helper()
	b.do("/goog/cdp/execute", fields{"cmd": method, "params": parameters}, answer)
}

func (b *browser) open(url string) { b.do("/url", fields{"url": url}, nil) }

// read returns the value of an expression, as text.
func (b *browser) read(expression string) (value string) {
	b.t.Helper()
	b.do("/execute/sync", fields{"script": "return String(" + expression + ")", "args": []any{}}, &value)
	return value
}

// await waits until an expression matches each pattern.
func (b *browser) await(expression string, patterns ...string) {
	b.t.Helper()
	eventually(b.t, func() error {
		value := b.read(expression)
		for _, p := range patterns {
			if !regexp.MustCompile("(?s)" + p).MatchString(value) {
				return fmt.Errorf("no %q in %s, which is:\n%s", p, expression, value)
			}
		}
		return nil
	})
}

func (b *browser) awaitText(patterns ...string) {
	b.t.Helper()
	b.await("document.body.innerText", patterns...)
}

func (b *browser) press(keys string) {
	var actions []fields
	for _, key := range keys {
		actions = append(actions, fields{"type": "keyDown", "value": string(key)}, fields{"type": "keyUp", "value": string(key)})
	}
	b.do("/actions", fields{"actions": []fields{{"type": "key", "id": "keyboard", "actions": actions}}}, nil)
}

func (b *browser) click(selector string) {
	b.t.Helper()
	var element map[string]string
	b.do("/element", fields{"using": "css selector", "value": selector}, &element)
	for _, id := range element {
		b.do("/element/"+id+"/click", fields{}, nil)
	}
}

// become changes the window's width and colours.
func (b *browser) become(width int, scheme string) {
	b.devTools("Emulation.setDeviceMetricsOverride", fields{"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false}, nil)
	b.devTools("Emulation.setEmulatedMedia", fields{"features": []fields{{"name": "prefers-color-scheme", "value": scheme}}}, nil)
}

// save writes a PNG of the page, down to the height that an expression gives.
func (b *browser) save(path, height string, scale float64) {
	b.t.Helper()
	var shot struct{ Data []byte }
	clip := fields{"x": 0, "y": 0, "width": json.Number(b.read("innerWidth")), "height": json.Number(b.read(height)), "scale": scale}
	b.devTools("Page.captureScreenshot", fields{"captureBeyondViewport": true, "clip": clip}, &shot)
	if err := os.WriteFile(path, shot.Data, 0o644); err != nil {
		b.t.Fatal(err)
	}
}

// expectNoErrors fails if a script has, or the policy has refused anything, since the last call.
func (b *browser) expectNoErrors() {
	b.t.Helper()
	var entries []struct{ Source, Message string }
	b.do("/se/log", fields{"type": "browser"}, &entries)
	for _, e := range entries {
		if e.Source != "network" {
			b.t.Errorf("the browser logged: %s", e.Message)
		}
	}
}
