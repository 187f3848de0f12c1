package dns

import (
	"context"
	"net"
	"time"

	"github.com/miekg/dns"
)

// forwardTimeout leaves time for a second resolver within the five seconds that
// clients wait.
const forwardTimeout = 2 * time.Second

// forward asks the machine's resolvers in turn. It runs in the machine's network
// namespace, so a resolver on loopback, such as systemd's, works for pods too.
func (s *Server) forward(ctx context.Context, network string, query *dns.Msg) *dns.Msg {
	answer := new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	select {
	case s.forwards <- struct{}{}:
		defer func() { <-s.forwards }()
	default:
		return answer
	}
	conf, err := dns.ClientConfigFromFile(s.cfg.ResolvConf)
	if err != nil {
		return answer
	}
	client := dns.Client{Net: network, Timeout: forwardTimeout}
	for _, server := range conf.Servers {
		got, _, err := client.ExchangeContext(ctx, query, net.JoinHostPort(server, conf.Port))
		if err != nil {
			continue
		}
		answer = got
		if got.Rcode != dns.RcodeServerFailure && got.Rcode != dns.RcodeRefused {
			break
		}
	}
	return answer
}
