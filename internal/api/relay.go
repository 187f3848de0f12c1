package api

import (
	"io"
	"maps"
	"net/http"
	"strings"
)

// DropCredentials leaves nothing in a request that is passed on with which its
// target could act as the caller, or that it might take for the server's word.
func DropCredentials(header http.Header) {
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return name == "Authorization" || name == ClientHeader || strings.HasPrefix(name, "Impersonate-") ||
			name == "X-Remote-User" || name == "X-Remote-Uid" || name == "X-Remote-Group" || strings.HasPrefix(name, "X-Remote-Extra-")
	})
	// A token among the subprotocols is still there if the caller was known by other means.
	const offered = "Sec-Websocket-Protocol"
	var protocols []string
	for protocol := range strings.SplitSeq(strings.Join(header[offered], ","), ",") {
		if protocol = strings.TrimSpace(protocol); protocol != "" && !strings.HasPrefix(protocol, TokenProtocol) {
			protocols = append(protocols, protocol)
		}
	}
	header.Del(offered)
	if protocols != nil {
		header.Set(offered, strings.Join(protocols, ", "))
	}
}

// Confine takes from an answer that is passed back what only the API may decide.
func Confine(resp *http.Response) {
	// A pod does not decide which other sites may read from the API's origin.
	for _, name := range []string{"Credentials", "Headers", "Methods", "Origin"} {
		resp.Header.Del("Access-Control-Allow-" + name)
	}
	resp.Header.Del(AuthenticatedHeader)
	// With CloseWrite hidden, the end of either side ends both, so a pod cannot hold on to a client that has gone.
	if stream, ok := resp.Body.(io.ReadWriteCloser); ok && resp.StatusCode == http.StatusSwitchingProtocols {
		resp.Body = struct{ io.ReadWriteCloser }{stream}
	}
}
