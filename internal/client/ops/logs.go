package ops

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/client/logs"
)

// Logs passes on the lines of an object's pods. It fills in the query's namespace, kind and name.
// An object that does not exist is an error only if nothing is kept of it either.
func (c *Client) Logs(ctx context.Context, args []string, q logs.Query, each func(logs.Line) error) error {
	r, err := c.ref(ctx, args)
	if err != nil {
		return err
	}
	_, absent := c.get(ctx, r)
	if !apierrors.IsNotFound(absent) {
		absent = nil // Reading logs takes no right to the object.
	}
	q.Namespace, q.Kind, q.Name, q.Follow = r.namespace, r.kind.Kind, r.name, q.Follow && absent == nil
	missed := false
	q.Missed = func(err error) {
		missed = true
		c.warning("%s", err)
	}
	empty := true
	err = logs.Read(ctx, c.core, q, func(line logs.Line) error {
		empty = false
		return each(line)
	})
	switch {
	case err != nil:
		return err
	case missed:
		return errors.New("some logs could not be read")
	case empty && absent == nil:
		c.warn.Say("No pod of %s has a line to show.", r)
	case empty:
		return absent
	}
	return nil
}
