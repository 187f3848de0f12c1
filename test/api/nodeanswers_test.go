package api_test

import (
	"bufio"
	"crypto/tls"
	"encoding/json"
	"io"
	"net/http"
	"sync"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/server"
)

// answerAs takes the place of a stopped agent, and gives each request of the server's the same answer.
func (c *cluster) answerAs(j *joiner, answer string) {
	node := c.asNode(j)
	request := func(method, path string) *http.Request {
		return ok(http.NewRequestWithContext(c.t.Context(), method, node.config.Host+path, nil))
	}
	config := ok(rest.TLSConfigFor(node.config))
	serve := func(call *nodeapi.Call) error {
		req := request(http.MethodPost, nodeapi.AnswerPath+"?id="+call.ID)
		conn, err := tls.Dial("tcp", req.Host, config)
		if err != nil {
			return err
		}
		defer conn.Close()
		tunnel, err := nodeapi.RequestUpgrade(req.Context(), conn, req)
		if err != nil {
			return err
		}
		if _, err := http.ReadRequest(bufio.NewReader(tunnel)); err != nil {
			return err
		}
		_, err = io.WriteString(tunnel, answer)
		return err
	}
	feed, err := node.http.Do(request(http.MethodGet, nodeapi.FeedPath))
	must(c.t, err)
	var serving sync.WaitGroup
	c.t.Cleanup(serving.Wait)
	serving.Go(func() {
		defer feed.Body.Close()
		for messages := json.NewDecoder(feed.Body); ; {
			var m nodeapi.Message
			if messages.Decode(&m) != nil {
				return
			}
			if m.Call != nil && m.Call.Dial {
				if err := serve(m.Call); err != nil {
					c.t.Error(err)
				}
			}
		}
	})
}

func TestANodesAnswersAreNotTakenOnTrust(t *testing.T) {
	c := startWith(t, server.Config{})
	j := c.joiner("worker").join()
	c.runOn("worker", "web")
	j.stop()
	c.answerAs(j, "HTTP/1.1 500 Internal Server Error\r\nAccess-Control-Allow-Origin: *\r\nContent-Length: 2\r\n\r\n{}")

	c.get("/api/v1/nodes/worker/proxy/metrics/resource").want(http.StatusServiceUnavailable, "its agent answered with the status 500")
	log := c.get("/api/v1/namespaces/default/pods/web/log").want(http.StatusInternalServerError, "{}")
	if origins := log.header.Get("Access-Control-Allow-Origin"); origins != "" {
		t.Errorf("a node has opened the API's origin to %q", origins)
	}
}
