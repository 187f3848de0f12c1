//go:build linux

package e2e

import (
	"bufio"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/cli/demo/traffic"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/datadir"
)

const shopHost = "shop.example.com"

// openShop deploys testdata/shop.yaml, with a certificate that has so long left, and has its CronJob fail.
func (c *cluster) openShop(certificateLeft time.Duration) {
	c.t.Helper()
	c.kubectl("apply", "-f", "testdata/shop.yaml")
	key, keyPEM, err := pki.NewKey()
	c.must("", err)
	expires := time.Now().Add(certificateLeft)
	template := &x509.Certificate{DNSNames: []string{shopHost}, NotBefore: expires.AddDate(0, 0, -90), NotAfter: expires}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	c.must("", err)
	c.apply(fmt.Sprintf(`{apiVersion: v1, kind: Secret, metadata: {name: web-tls, namespace: shop},
  stringData: {tls.crt: %q, tls.key: %q}}`,
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), keyPEM))
	c.kubectl("-n=shop", "create", "job", "invoices-tonight", "--from=cronjob/invoices")
	c.kubectl("-n=shop", "rollout", "status", "deployment/web", "--timeout=1m")
	c.kubectl("-n=shop", "wait", "job/invoices-tonight", "--for=condition=Failed", "--timeout=1m")
}

func visitShop(t testing.TB, address, path string, perSecond int) *traffic.Stream {
	awaitAnswer(t, "http://"+address, shopHost, "v")
	s := traffic.Start(t.Context(), traffic.Config{URL: "http://" + address + path, Host: shopHost, KeepAlive: true, PerSecond: perSecond})
	t.Cleanup(func() { s.Stop() })
	return s
}

// awaitStatus returns what `wherry status` prints, once that matches each pattern.
func (c *cluster) awaitStatus(patterns ...string) (out string) {
	c.t.Helper()
	eventually(c.t, func() (err error) {
		out, err = c.client("", "status")
		for _, p := range patterns {
			if err == nil && !regexp.MustCompile("(?m)"+p).MatchString(out) {
				err = fmt.Errorf("no %q in:\n%s", p, out)
			}
		}
		return err
	})
	return out
}

func (c *cluster) historyOf(name string) history.Series {
	c.t.Helper()
	var report history.Report
	c.must("", json.Unmarshal([]byte(c.kubectl("get", "--raw", history.WorkloadsPath+"?span=168h&namespace=shop&name="+name)), &report))
	if len(report.Series) == 0 {
		return history.Series{}
	}
	return report.Series[0]
}

func TestStatusShowsWhatIsHappeningAndWhatHappened(t *testing.T) {
	l := newLAN(t)
	c := startCluster(t, "--listen", ":6443", "--node-ip", l.address(1))
	c.awaitStatus("The cluster has no application", "Last backup +none yet")
	c.openShop(5*24*time.Hour + time.Hour)
	w := c.join(l, "worker")
	stray, err := net.Listen("tcp", ":5000")
	c.must("", err)
	defer stray.Close()

	t.Log("requests count for their workload, through whichever node they come")
	visits := visitShop(t, w.address, "/work", 20)
	t.Log(c.awaitStatus(
		`^shop +deployment/web +Ready +2/2 +1 +\d\S* +·*[▁-▇]+ +0% +\S+ m?s +\S+ MiB +·*[▁-▇]+ +https://shop.example.com \+1$`,
		`^shop +statefulset/database +Ready +1/1 +1 +[4-6]\d\.\d MiB +·*[▁-▇]+ +12\.0 MiB +[\d.]+:30432$`,
		`^default +deployment/wiki +Asleep +1/1`, `^shop +cronjob/invoices +Failing`, `^cronjob/invoices in shop: .*code 3`,
		`^worker +Ready +\d\.\d\d of \d+ +.* of .*iB +·*[▁-▇]+ +.* of .*iB$`,
		`80, 443 for the ingress`, `5000 for another program`, `6443 for the API server`, `8472/UDP for the tunnel`,
		`30432 for service/database in shop`, `secret/web-tls in shop expires in 5d`,
	))
	visits.Stop()

	t.Log("a release that fails every request shows, and so do requests that find no pod")
	c.kubectl("-n=shop", "set", "env", "deployment/web", "BROKEN=1")
	c.kubectl("-n=shop", "rollout", "status", "deployment/web", "--timeout=1m")
	visits = visitShop(t, l.address(1), "/cart", 50)
	c.awaitStatus(`^shop +deployment/web +Failing +2/2 +2 .* [1-9][\d.]*% `,
		`^deployment/web in shop: requests are failing .*500 on POST /cart`)
	c.kubectl("-n=shop", "scale", "deployment/web", "--replicas=0")
	c.kubectl("-n=shop", "wait", "pod", "-l=app=web", "--for=delete", "--timeout=1m")
	gone := time.Now().Unix()
	eventually(t, func() error {
		if now := c.historyOf("web").Now; now == nil || now.At < gone+2 || now.Memory > 0 || now.Failures == 0 {
			return fmt.Errorf("now is %+v", now)
		}
		return nil
	})
	visits.Stop()

	t.Log("the history outlasts a restart, and is not written before")
	c.wherry("backup", "--full", c.home+"/backup")
	if _, err := os.Stat(datadir.Dir(c.dataDir).History()); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("there is a checkpoint already: %v", err)
	}
	c.stop()
	c.start()
	c.awaitStatus(`^shop +deployment/web +Stopped`, `Last backup +succeeded`)
	kept := c.historyOf("web")
	if !slices.ContainsFunc(kept.Points, func(p history.Point) bool { return p.Failures > 0 && p.CPU > 0 && p.Memory > 0 && p.P95 > 0 }) ||
		len(kept.Rollouts) != 2 || kept.Rollouts[1].Revision != 2 {
		t.Errorf("what is kept is %+v", kept)
	}

	limitedUsersSeeTheirOwn(c)
	theConsoleOnlyReadsForItsOwner(c)

	t.Log("a namespace takes its history with it")
	c.kubectl("delete", "namespace", "shop")
	c.kubectl("create", "namespace", "shop")
	if inherited := c.historyOf("web"); inherited.Name != "" {
		t.Errorf("a new namespace has %+v", inherited)
	}
}

func limitedUsersSeeTheirOwn(c *cluster) {
	viewer := "--kubeconfig=" + textFile(c.t, c.wherry("kubeconfig", "viewer", "--role=view", "-n=shop"))
	var status ops.Status
	c.must("", json.Unmarshal([]byte(c.must(c.client("", "status", viewer, "-o=json"))), &status))
	if status.Namespace != "shop" || len(status.Applications) != 3 || status.Applications[0].Now == nil || status.Machines != nil ||
		!slices.Equal(status.Omitted, []string{"certificates, which you may not read"}) {
		c.t.Errorf("a viewer of one namespace sees %+v", status)
	}
	for _, path := range []string{history.WorkloadsPath, history.WorkloadsPath + "?namespace=default", history.NodesPath} {
		_, err := c.try("get", "--raw", path, viewer)
		expectOutput(c.t, fmt.Sprint(err), "Forbidden")
	}
	_, err := c.try("get", "--raw", history.NodesPath+"?span=1000h")
	expectOutput(c.t, fmt.Sprint(err), `the span "1000h" is not a time of up to 168h`)
}

// startConsole returns the address that `wherry console` prints, and a function that ends it.
func (c *cluster) startConsole(flags ...string) (url string, stop func()) {
	c.t.Helper()
	cmd := exec.Command(program(c.t, "wherry"), append([]string{"console"}, flags...)...)
	cmd.Env, cmd.Stderr = c.environment(), os.Stderr
	out, err := cmd.StdoutPipe()
	c.must("", errors.Join(err, cmd.Start()))
	stop = func() {
		if cmd.ProcessState == nil {
			c.must("", errors.Join(cmd.Process.Signal(os.Interrupt), cmd.Wait()))
		}
	}
	c.t.Cleanup(stop)
	return strings.Fields(c.must(bufio.NewReader(out).ReadString('\n')))[1], stop
}

func theConsoleOnlyReadsForItsOwner(c *cluster) {
	url, stop := c.startConsole()
	defer stop()
	base, token, _ := strings.Cut(url, "#token=")
	expectOutput(c.t, base, `^http://127\.0\.0\.1:\d+/$`)
	const database = "namespace=shop&kind=StatefulSet&name=database"
	for _, ask := range []struct{ method, path, host, token, want string }{
		{"GET", "", "", "", `^200 <!doctype`},
		{"GET", "api/status?span=1h", "localhost:9", token, `^200 .*"name":"wiki".*"secret":"web-tls"`},
		{"GET", "api/application?span=24h&" + database, "", token,
			`^200 .*"volumes":\[\{"name":"data-database-0","size":67108864,"used":12`},
		{"GET", "api/application?span=1h&namespace=shop&kind=Deployment&name=web", "", token, `^200 .*"revision":2,"current":true`},
		{"GET", "api/logs?" + database, "", token, `^200 .*"pod":"database-0".* is text\\\\x1b\[2J"`},
		{"GET", "api/application?span=1h&namespace=shop&kind=Secret&name=database", "", token, `^404 `},
		{"GET", "api/logs?namespace=shop&kind=Pod&name=../secrets/database", "", token, `^400 `},
		{"GET", "api/status?span=1h", "", "", `^401 `},
		{"GET", "api/logs?" + database, "", token[1:], `^401 `},
		{"GET", "api/status?span=1h", "localhost.example.com", token, `^421 `},
		{"GET", "", "example.com", "", `^421 `},
		{"POST", "api/status?span=1h", "", token, `^405 `},
	} {
		req, err := http.NewRequest(ask.method, base+ask.path, nil)
		c.must("", err)
		req.Host, req.Header["Authorization"] = ask.host, []string{"Bearer " + ask.token}
		resp, err := (&http.Client{Timeout: patience}).Do(req)
		c.must("", err)
		line, err := bufio.NewReader(resp.Body).ReadString('\n')
		if _ = resp.Body.Close(); !errors.Is(err, io.EOF) {
			c.must("", err)
		}
		expectOutput(c.t, fmt.Sprint(resp.StatusCode, " ", line), ask.want)
		if secret := regexp.MustCompile(`swordfish|c3dvcmRmaXNo|BEGIN |LS0tLS1CRUdJT`).FindString(line); secret != "" {
			c.t.Errorf("%s shows %q of a Secret", ask.path, secret)
		}
	}
}
