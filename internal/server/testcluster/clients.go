package testcluster

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

// An Account names a ServiceAccount.
type Account struct{ Namespace, Name string }

func (a Account) user() string { return serviceaccount.MakeUsername(a.Namespace, a.Name) }

// Client describes a client. Its zero value is an administrator whose calls go well.
type Client struct {
	Account Account
	// Seed, if set, chooses the faults that its calls meet.
	Seed *uint64
}

// A hostile client is known by a group in its certificate, which is this and a number.
const hostileGroup = "wherry:hostile:"

// ClientConfig returns a configuration with no rate limit. It has a certificate, which Advance does not expire.
func (c *Cluster) ClientConfig(client Client) (*rest.Config, error) {
	name, groups := "admin", []string{user.SystemPrivilegedGroup}
	if account := client.Account; account != (Account{}) {
		if err := c.checkAccount(account); err != nil {
			return nil, err
		}
		name, groups = account.user(), serviceaccount.MakeGroupNames(account.Namespace)
	}
	if client.Seed != nil {
		groups = append(groups, c.faults.addHostile(*client.Seed))
	}
	return c.configFor(name, groups...)
}

func (c *Cluster) checkAccount(a Account) error {
	if kinds.ServiceAccounts.Get(c.Store.Durable(), a.Namespace, a.Name) == nil {
		return fmt.Errorf("the namespace %q has no ServiceAccount %q", a.Namespace, a.Name)
	}
	return nil
}

func (c *Cluster) configFor(name string, groups ...string) (*rest.Config, error) {
	credential, err := c.Plane.Authority.Client(name, groups...)
	config := c.RESTConfig()
	config.CertData, config.KeyData = credential.Cert, credential.Key
	return config, err
}

// clientOf tells one client's calls from another's, as far as their credentials do.
func clientOf(u user.Info) string {
	groups := u.GetGroups()
	if i := slices.IndexFunc(groups, func(g string) bool { return strings.HasPrefix(g, hostileGroup) }); i >= 0 {
		return groups[i]
	}
	return u.GetName()
}

// Rights is how an account's rights fit what it has asked for. Each is a verb and a resource, and the lists are sorted.
type Rights struct{ Denied, Unused []string }

// Rights returns those of an account, by whatever credential it has used.
func (c *Cluster) Rights(a Account) (Rights, error) {
	if err := c.checkAccount(a); err != nil {
		return Rights{}, err
	}
	allowed, denied := c.journal.requestsOf(a.user())
	rights := Rights{Unused: rbac.Unused(c.Store.Durable(), &user.DefaultInfo{Name: a.user()}, allowed)}
	for _, asked := range denied {
		what := asked.Verb + " " + asked.Path
		if asked.ResourceRequest {
			what = rbac.Describe(asked.Verb, asked.APIGroup, asked.Resource, asked.Subresource)
		}
		rights.Denied = append(rights.Denied, what)
	}
	slices.Sort(rights.Denied)
	rights.Denied = slices.Compact(rights.Denied)
	return rights, nil
}
