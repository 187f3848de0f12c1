//go:build linux && browser

package e2e

import (
	"flag"
	"fmt"
	"math"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

var (
	screenshots = flag.String("screenshots", "", "directory for a picture of each page of the console, wide and narrow")
	picture     = flag.String("picture", "", "file for the README's picture of the console")
)

// inspect checks that a page fits a desk and a phone, and saves how it looks on each.
func (b *browser) inspect(name string) {
	b.t.Helper()
	for _, screen := range []struct {
		width  int
		scheme string
	}{{390, "dark"}, {1280, "dark"}, {390, "light"}, {1280, "light"}} {
		b.become(screen.width, screen.scheme)
		if width := b.read("document.documentElement.scrollWidth"); width != fmt.Sprint(screen.width) {
			b.t.Errorf("%s is %s pixels wide on a screen of %d", name, width, screen.width)
		}
		if *screenshots != "" {
			file := fmt.Sprintf("%s-%d-%s.png", name, screen.width, screen.scheme)
			b.save(filepath.Join(*screenshots, file), "document.documentElement.scrollHeight", 1)
		}
	}
	b.expectNoErrors()
}

// tide sends the shop requests whose rate rises and falls, for some periods of ten seconds.
func tide(t *testing.T, from, periods int) {
	for period := from; period < from+periods; period++ {
		rate := 30 + 14*math.Sin(float64(period)/2.5) + float64(period)/2
		pages, carts := visitShop(t, "127.0.0.1", "/work", int(rate/2)), visitShop(t, "127.0.0.1", "/cart", int(rate/2))
		<-time.After(10 * time.Second) // This is the length of the load, and waits for nothing.
		pages.Stop()
		carts.Stop()
	}
}

func TestTheConsoleInABrowser(t *testing.T) {
	c := startCluster(t, "--node-name", "vps")
	url, stopConsole := c.startConsole()
	base, _, _ := strings.Cut(url, "#")
	b := startBrowser(t)

	b.open(base)
	b.awaitText("This page needs its token")
	b.inspect("no-token")
	b.open(url)
	b.awaitText("Nothing is running yet", "wherry deploy")
	b.await("location.href", "#/$")
	b.inspect("empty")

	c.openShop(61 * 24 * time.Hour)
	b.open(base + "#/shop/Deployment/web")
	periods := 2
	if *picture != "" {
		periods = 9
	}
	tide(t, 0, periods)
	c.kubectl("-n=shop", "set", "image", "deployment/web", "app=app:v2")
	tide(t, periods, periods)

	t.Log("a broken release is marked on the plots, and explained")
	c.kubectl("-n=shop", "set", "env", "deployment/web", "BROKEN=1")
	tide(t, 2*periods, 2)
	visits := visitShop(t, "127.0.0.1", "/cart", 20)
	b.awaitText("Failing", "Requests are failing", "wherry rollback deployment/web -n shop", "there is no table named carts", `r3`)
	b.inspect("failing")
	c.must(c.client("", strings.Fields(b.read(`document.querySelector(".command code").textContent`))[1:]...))
	visits.Stop()
	tide(t, 2*periods+2, periods)

	t.Log("a canary's verdict is live")
	visitShop(t, "127.0.0.1", "/work", 6)
	c.kubectl("-n=shop", "annotate", "deployment/web", "wherry/canary=20,50", "wherry/canary-hold=1h")
	c.kubectl("-n=shop", "set", "image", "deployment/web", "app=app:v3")
	b.awaitText("Canary: revision 5 against revision 4", "20%", "nine in ten took", "wherry promote deployment/web -n shop")
	if b.click(`[data-span="15m"]`); *picture != "" {
		b.await(`document.querySelector(".times").innerText`, `\d\d:\d\d:\d\d`)
		b.save(*picture, `Math.round(scrollY + document.querySelector(".plots").getBoundingClientRect().bottom + 22)`, 1)
	}
	b.inspect("canary")

	t.Log("the keyboard reads a plot, and finds an application")
	b.read(`document.querySelector(".canvas").focus()`)
	b.press(keyLeft + keyLeft)
	b.await(`document.activeElement.ariaValueText`, `^\d\d:\d\d:\d\d: all \S+/s, failed \S+/s$`)
	b.press(keyEscape)
	b.awaitText("1 thing needs attention", "cronjob/invoices", "Asleep", "30432", "expires in 61 days", "No full backup")
	b.inspect("overview")
	b.press("/datab" + keyEnter)
	b.await(`[...document.querySelectorAll("a.name")].map(a => a.text + (a === document.activeElement))`, "^databasetrue$")
	b.press(keyEnter)

	t.Log("a log is text, and a refresh keeps the focus")
	b.awaitText("StatefulSet in shop", "12 MiB of 64 MiB", `<img src=x onerror=alert\(1\)> is text\\x1b\[2J`)
	b.await(`document.querySelectorAll("main img").length`, "^0$")
	b.press(keyTab)
	focused := b.read(`(window.focused = document.activeElement).ariaLabel`)
	c.kubectl("-n=shop", "scale", "statefulset/database", "--replicas=2")
	b.awaitText("2 of 2 pods ready", `database-1\s+<img`)
	b.await(`document.activeElement === window.focused && document.activeElement.ariaLabel`, "^"+focused+"$")
	b.inspect("database")

	b.open(base + "#/shop/CronJob/invoices")
	b.awaitText("code 3", "the mail server refused the password", "kubectl create job invoices-again")
	b.inspect("cronjob")
	b.open(base + "#/shop/Deployment/gone")
	b.awaitText("the namespace shop has no Deployment named gone")
	b.inspect("missing")

	t.Log("a page says when it is out of date, and recovers")
	b.open(base + "#/default/Deployment/wiki")
	b.awaitText("Asleep")
	c.stop()
	b.awaitText("This page is as it was at", "cannot reach the cluster")
	b.inspect("stale")
	c.start()
	b.await(`document.querySelectorAll(".stale").length`, "^0$")
	stopConsole()
	b.awaitText("wherry console is no longer running")
	b.expectNoErrors()
}
