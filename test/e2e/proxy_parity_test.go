//go:build linux

package e2e

import (
	"bufio"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/test/upstream"
)

var askUpstream = flag.Bool("upstream", false, "send the proxy's requests through upstream too, and rewrite its golden file")

// In the golden file each line is a request and upstream's answer. Where Wherry differs, its own follows.
const proxyGolden, answerMark, differenceMark = "testdata/proxy.golden", " => ", " BUT "

const linkedPage = `<a href="/a/?b">a</a> <img src="c.png"/> <form action="http://POD:8080/d"></form> <a href="https://API/e">e</a> ` +
	`<a href="https://example.com/f">f</a> <p title="/g">/h</p> <script src="/i.js">"<a href=/j>"</script>`

// proxyRequests are each a method, a path, and perhaps headers and a body, separated by " | ". A
// path is below the namespace, or is a node's. POD, NODE, HOST and API stand for what differs between runs.
var proxyRequests = []string{
	"GET | pods/web/proxy/",
	"GET | pods/web/proxy?a=b",
	"HEAD | pods/web/proxy",
	"POST | pods/web/proxy | hello",
	"GET | pods/web:8080/proxy/a/b/?c=d&e=%2F;f",
	"GET | pods/http:web:/proxy/a%20b/%3F",
	"GET | pods/web/proxy/a%2Fb",
	"GET | pods/web/proxy/a//b/./c/../d",
	"GET | pods/https:web:8443/proxy/a",
	"PUT | pods/web/proxy/a | Content-Type: text/plain | hello",
	"PATCH | pods/web/proxy/a | hello",
	"DELETE | pods/web/proxy/a",
	"OPTIONS | pods/web/proxy/a",
	"HEAD | pods/web/proxy/a",
	"PROPFIND | pods/web/proxy/a",
	"GET | pods/web/proxy/a?watch=1&timeout=1ns | Accept: text/html",
	"GET | pods/web/proxy/a | Cookie: a=b | X-Forwarded-For: 192.0.2.1 | X-Forwarded-Host: front | X-Forwarded-Uri: /forged",
	"GET | pods/web/proxy/a | Impersonate-User: jo | Impersonate-Group: system:masters | Impersonate-Extra-Scope: all",
	"GET | pods/web/proxy/a | X-Remote-User: jo | X-Remote-Group: system:masters | X-Remote-Extra-Scope: all",
	"GET | pods/web/proxy/a | Impersonate-User: jo",
	"GET | pods/web/proxy/answer?status=500&body=broken",
	"GET | pods/web/proxy/answer?Access-Control-Allow-Origin=*&Set-Cookie=a",
	"GET | pods/web/proxy/answer?status=302&Location=/login/?next",
	"GET | pods/web/proxy/answer?status=302&Location=login",
	"GET | pods/web/proxy/answer?status=307&Location=http://POD:8080/login",
	"GET | pods/web/proxy/answer?status=302&Location=https://API/login",
	"GET | pods/web/proxy/answer?status=302&Location=https://example.com/login",
	"GET | pods/web/proxy/answer?status=302&Location=/api/v1/namespaces/SPACE/pods/web/proxy/login",
	"GET | pods/web/proxy/answer?Content-Type=text/html&body=PAGE",
	"GET | pods/web/proxy/answer?Content-Type=text/html%3Bcharset=utf-8&Content-Encoding=gzip&body=PAGE",
	"GET | pods/web/proxy/answer?Content-Type=text/plain&body=PAGE",
	"GET | pods/web/proxy/echo | Connection: Upgrade | Upgrade: websocket | Sec-Websocket-Protocol: chat",
	"POST | pods/web/proxy/echo | Connection: Upgrade | Upgrade: SPDY/3.1",
	"GET | pods/https:web:8443/proxy/echo?a=b | Connection: Upgrade | Upgrade: websocket",
	"GET | pods/web/proxy/a | Connection: Upgrade | Upgrade: websocket",
	"GET | pods/web:81/proxy/",
	"GET | pods/web:81/proxy/ | Connection: Upgrade | Upgrade: websocket",
	"GET | pods/web:99999/proxy/",
	"GET | pods/web:plain/proxy/",
	"GET | pods/ftp:web:8080/proxy/",
	"GET | pods/missing/proxy/",
	"GET | pods/unscheduled/proxy/",

	"GET | services/web/proxy/a",
	"GET | services/web:80/proxy",
	"GET | services/ports:plain/proxy/a",
	"GET | services/https:ports:443/proxy/a",
	"GET | services/https:ports:secure/proxy/answer?status=302&Location=/login",
	"GET | services/web/proxy/answer?Content-Type=text/html&body=PAGE",
	"GET | services/web/proxy/echo | Connection: Upgrade | Upgrade: websocket",
	"GET | services/ports/proxy/",
	"GET | services/ports:8080/proxy/",
	"GET | services/ports:other/proxy/",
	"GET | services/empty/proxy/",
	"GET | services/manual/proxy/",
	"GET | services/external/proxy/",
	"GET | services/missing/proxy/",
	"GET | services/missing:80/proxy/",
	"GET | services/a:b:c:d/proxy/",

	"GET | nodes/NODE:8080/proxy/a",
	"GET | nodes/https:NODE:8443/proxy/answer?status=302&Location=/login",
	"GET | nodes/NODE:81/proxy/",
	"GET | nodes/missing/proxy/",
	"GET | nodes/a:b:c:d/proxy/",
}

// createMirrors makes what proxyRequests name. The pod host has the node's network.
func (s *space) createMirrors(node string) {
	const mirror = `containers: [{args: [mirror], ports: [{containerPort: 8080, name: plain}], readinessProbe: {tcpSocket: {port: 8080}}}]`
	s.create("web", "{nodeName: "+node+", "+mirror+"}")
	s.create("host", "{nodeName: "+node+", hostNetwork: true, "+mirror+"}")
	s.create("unscheduled", "{nodeSelector: {no: node}, containers: [{}]}")
	s.await("host", "Running ready")
	address := s.await("web", "Running ready").Status.PodIP
	s.apply(`{apiVersion: v1, kind: List, items: [
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80, targetPort: plain}]}},
{apiVersion: v1, kind: Service, metadata: {name: empty}, spec: {selector: {app: none}, ports: [{port: 80}]}},
{apiVersion: v1, kind: Service, metadata: {name: external}, spec: {type: ExternalName, externalName: localhost}},
{apiVersion: v1, kind: Service, metadata: {name: manual}, spec: {ports: [{port: 80}]}},
{apiVersion: v1, kind: Endpoints, metadata: {name: manual}, subsets: [{addresses: [{ip: ` + address + `}], ports: [{port: 8080}]}]},
{apiVersion: v1, kind: Service, metadata: {name: ports}, spec: {selector: {app: web},
  ports: [{name: plain, port: 80, targetPort: 8080}, {name: secure, port: 443, targetPort: 8443}]}}]}`)
	s.becomes(func() string { // Three Services have it, each in a slice and in Endpoints.
		listed := s.kubectl("get", "endpointslices,endpoints", "-o", "jsonpath={.items[*].endpoints}{.items[*].subsets}")
		return fmt.Sprint(strings.Count(listed, address))
	}, "6")
}

// proxyAnswersAsUpstream holds the answers to proxyRequests to the golden file.
func proxyAnswersAsUpstream(s *space, node string) {
	ours := s.answers(s.config, node)
	if *askUpstream {
		var lines []string
		for i, theirs := range s.answers(s.copyToUpstream(node), node) {
			if theirs != ours[i] {
				theirs += differenceMark + ours[i]
			}
			lines = append(lines, proxyRequests[i]+answerMark+theirs+"\n")
		}
		s.check(os.WriteFile(proxyGolden, []byte(strings.Join(lines, "")), 0o644))
	}
	wanted := map[string]string{}
	for line := range strings.Lines(readText(proxyGolden)) {
		request, answers, _ := strings.Cut(strings.TrimSuffix(line, "\n"), answerMark)
		theirs, different, _ := strings.Cut(answers, differenceMark)
		wanted[request] = cmp.Or(different, theirs)
	}
	for i, request := range proxyRequests {
		if ours[i] != wanted[request] {
			s.Errorf("%s\ngot  %s\nwant %s", request, ours[i], wanted[request])
		}
	}
}

// copyToUpstream starts upstream's API server in the tests' network, and tells it of the same pods, Services and node.
func (s *space) copyToUpstream(node string) *rest.Config {
	theirs, err := upstream.Start(s.Context(), upstream.Options{
		Dir:            s.TempDir(),
		APIServerFlags: []string{"--disable-admission-plugins=ServiceAccount", "--kubelet-preferred-address-types=InternalIP"},
	})
	s.check(err)
	s.Cleanup(theirs.Close)
	client := corev1client.NewForConfigOrDie(theirs.Config)
	objects := s.kubectl("get", "namespace/"+s.name, "node/"+node, "-o", "json") + s.kubectl("get", "pods,services,endpoints", "-o", "json")
	objects = regexp.MustCompile(`"resourceVersion": "\d*"`).ReplaceAllString(objects, `"resourceVersion": ""`)
	s.kubectlWith(objects, "create", "--kubeconfig", theirs.Kubeconfig, "--validate=false", "-f", "-")
	pod, err := client.Pods(s.name).Get(s.Context(), "web", metav1.GetOptions{})
	s.check(err)
	pod.Status = corev1.PodStatus{PodIP: s.pod("web").Status.PodIP}
	_, err = client.Pods(s.name).UpdateStatus(s.Context(), pod, metav1.UpdateOptions{})
	s.check(err)
	return theirs.Config
}

func (s *space) answers(config *rest.Config, node string) (answers []string) {
	names := []string{
		"POD", s.pod("web").Status.PodIP, "HOST", s.pod("host").Status.PodIP, "API", strings.TrimPrefix(config.Host, "https://"),
		"SPACE", s.name, "NODE:", node + ":",
	}
	fill := strings.NewReplacer(names...)
	slices.Reverse(names)
	neutral := strings.NewReplacer(names...)
	for _, request := range proxyRequests {
		parts := strings.Split(fill.Replace(request), " | ")
		path := strings.ReplaceAll(parts[1], "PAGE", url.QueryEscape(fill.Replace(linkedPage)))
		answers = append(answers, neutral.Replace(s.ask(config, parts[0], path, parts[2:]...)))
	}
	return answers
}

// ownHeaders are those in a mirror's answer that each server's transport chooses for itself.
var ownHeaders = regexp.MustCompile(` (Accept-Encoding|Audit-Id|User-Agent): [^;]*;| Connection: close;`)

// ask sends one request over HTTP/1.1, follows no redirect, and describes the answer in a line.
// Each of more is a header or the body. After an upgrade it sends a line, which must come back.
func (s *space) ask(config *rest.Config, method, path string, more ...string) string {
	if !strings.HasPrefix(path, "nodes/") {
		path = "namespaces/" + s.name + "/" + path
	}
	header, body := http.Header{}, ""
	for _, part := range more {
		if name, value, ok := strings.Cut(part, ": "); ok {
			header.Add(name, value)
		} else {
			body = part
		}
	}
	req, err := http.NewRequestWithContext(s.Context(), method, config.Host+"/api/v1/"+path, strings.NewReader(body))
	s.check(err)
	req.Header = header
	config = rest.CopyConfig(config)
	config.NextProtos = []string{"http/1.1"}
	transport, err := rest.TransportFor(config)
	s.check(err)
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return "no answer"
	}
	defer resp.Body.Close()
	return ownHeaders.ReplaceAllString(describeAnswer(resp), "")
}

func describeAnswer(resp *http.Response) string {
	parts := []string{fmt.Sprint(resp.StatusCode)}
	if stream, upgraded := resp.Body.(io.Writer); upgraded {
		lines := bufio.NewScanner(resp.Body)
		lines.Scan()
		parts = append(parts, resp.Header.Get("Upgrade"), lines.Text())
		fmt.Fprintln(stream, "and back")
		lines.Scan()
		return strings.Join(append(parts, lines.Text()), " ")
	}
	content, _ := io.ReadAll(resp.Body)
	var status metav1.Status
	if json.Unmarshal(content, &status) == nil && status.Kind == "Status" {
		return strings.Join(append(parts, cmp.Or(string(status.Reason), "Unknown"), status.Message), " ")
	}
	for _, name := range []string{"Location", "Access-Control-Allow-Origin", "Set-Cookie"} {
		if value := resp.Header.Get(name); value != "" {
			parts = append(parts, name+": "+value)
		}
	}
	return strings.Join(append(parts, strings.Fields(string(content))...), " ")
}
