//go:build linux

package e2e

import (
	"flag"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/wherry-k8s/wherry/internal/base/imagefile"
	"github.com/wherry-k8s/wherry/test/pebble"
)

var withUFW = flag.Bool("ufw", false, "follow docs/production.md behind the installed ufw, with a private copy of its settings")

// productionScene has the server in the tests' own namespace, and a laptop on its network.
func productionScene(p *page) {
	const host = "app.example.com"
	l, authority := newLAN(p.t), pebble.Start(p.t, 80)
	laptop := l.add("laptop")
	onLaptop := func(phrase string) (output string) {
		p.t.Helper()
		b := p.next(phrase)
		laptop.check(laptop.within(func() (err error) {
			output, err = p.attempt(b)
			return err
		}))
		return output
	}
	authority.Resolve(host, l.address(1))
	p.write("hosts", "127.0.0.1 localhost\n"+l.address(1)+" "+host+"\n")
	p.mount(p.checkout+"/hosts", "/etc/hosts", "", syscall.MS_BIND, "")
	p.standIn("sudo", `exec env -u KUBECONFIG "$@"`)
	p.standIn("docker", standInDocker)
	p.write("compose.yaml", p.blocks("yaml")[0].text)
	p.write("db.env", "POSTGRES_PASSWORD=secret\n")
	build := func(version string) {
		config := v1.Config{Entrypoint: []string{"/app"}, Env: []string{"VERSION=" + version}}
		p.must("", os.RemoveAll(p.checkout+"/image.tar"))
		p.must("", imagefile.Create(p.checkout+"/image.tar",
			imagefile.Files{"/app": program(p.t, "app")}, imagefile.Image{Name: "built", Config: config}))
	}
	inDatabase := func(args ...string) (string, error) {
		return p.try(append([]string{"exec", "-n", "shop", "db-0", "--", "/app"}, args...)...)
	}

	if *withUFW {
		p.enableFirewall()
	}
	unit := append(strings.Fields(p.blocks("ini")[0].text), "wherry up --node-ip", l.address(1),
		"--acme-directory", authority.Directory, "--acme-ca-file", authority.CAFile)
	p.foreground(strings.Join(unit, " "))
	p.imageArchive("postgres.tar", "postgres:17")
	p.do("sudo wherry image load postgres.tar")

	p.follow("kubeconfig laptop")
	build("v1")
	onLaptop("wherry deploy")
	awaitHTTPS(p.t.(*testing.T), authority, l.address(1), host)
	p.do(`kubectl get secret -n shop ` + host + `-tls -o jsonpath='{.data.tls\.crt}' | base64 -d >chain.crt; CURL_CA_BUNDLE=chain.crt`)
	expectOutput(p.t, onLaptop("curl"), "v1 web-")
	if *withUFW {
		p.checkFirewall(laptop)
	}

	p.follow("kubeconfig ci")
	p.do(`DEPLOY_KEY=$(cat ci.kubeconfig)`)
	build("v2")
	onLaptop("--prune")
	expectOutput(p.t, p.do("curl --fail https://"+host), "v2 web-")

	p.must(inDatabase("append", "/var/lib/postgresql/data/orders", "rope"))
	p.follow("wherry backup")
	p.stop()
	p.wherry("reset", "--yes") // which makes this the spare machine
	p.must("", os.MkdirAll(p.dataDir, 0o700))
	p.follow("wherry restore")
	p.await("--resolve")
	eventually(p.t, func() error {
		orders, _ := inDatabase("cat", "/var/lib/postgresql/data/orders")
		return lacks(orders, "rope")
	})

	p.foreground(strings.Join(unit, " ")) // as in a real recovery, after which the laptop's kubeconfig still works
	expectOutput(p.t, onLaptop("wherry status"), `shop +deployment/web +Ready`)
	onLaptop("wherry rollback")
	expectOutput(p.t, p.do("curl --fail https://"+host), "v1 web-")
	p.do("wherry why -n shop ingress/web")
}

func (p *page) firewallBlocks() []block {
	return slices.DeleteFunc(p.blocks("sh"), func(b block) bool { return !strings.HasPrefix(b.text, "sudo ufw") })
}

func (p *page) enableFirewall() {
	p.do("cp -a /etc/ufw ~/ufw")
	p.mount(p.home+"/ufw", "/etc/ufw", "", syscall.MS_BIND, "")
	p.t.Cleanup(func() { p.must(p.run("", "ufw", "disable")) })
	p.must(p.attempt(p.firewallBlocks()[0]))
}

// checkFirewall publishes port 8000, which must be closed to the laptop until the page opens it.
func (p *page) checkFirewall(laptop *machine) {
	want := func(open bool, when string) {
		p.t.Helper()
		err := laptop.within(func() error {
			conn, err := net.DialTimeout("tcp", laptop.lan.address(1)+":8000", time.Second)
			if err != nil {
				return err
			}
			return conn.Close()
		})
		if (err == nil) != open {
			p.t.Fatalf("%s, a connection to a published port gave: %v", when, err)
		}
	}
	expectOutput(p.t, p.kubectl("exec", "-n", "shop", "db-0", "--", "/app", "get", "http://web:8080"), "v1 web-")
	p.kubectl("expose", "-n", "shop", "deployment/web", "--name=public", "--type=LoadBalancer", "--port=8000", "--target-port=8080")
	awaitAnswer(p.t, "http://"+laptop.lan.address(1)+":8000", "", "v1 web-")
	want(false, "behind the page's rules")
	p.do("ufw reload")
	want(false, "after a reload")

	p.do("ufw route delete deny out on wherry+ && ufw deny 8000")
	want(true, "with input rules alone")
	p.do("ufw route deny out on wherry+")
	want(false, "with the rule back")
	p.must(p.attempt(p.firewallBlocks()[1]))
	want(true, "once the page has opened it")
}
