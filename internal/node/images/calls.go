//go:build linux

package images

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// Answer implements nodeapi.Agent.Images.
func (s *Store) Answer(ctx context.Context, call nodeapi.ImageCall, body io.Reader) (io.ReadCloser, error) {
	if slices.ContainsFunc(call.Digests, func(d string) bool { return !imageapi.IsDigest(d) }) {
		return nil, apierrors.NewBadRequest("that is not a SHA-256 digest")
	}
	if call.Do == nodeapi.SendContent && len(call.Digests) == 1 {
		return s.send(call.Digests[0])
	}
	answer, err := s.answer(ctx, call, body)
	if err != nil {
		return nil, asStatus(err)
	}
	data, err := json.Marshal(answer)
	return io.NopCloser(bytes.NewReader(data)), err
}

func (s *Store) answer(ctx context.Context, call nodeapi.ImageCall, body io.Reader) (any, error) {
	switch one := len(call.Digests) == 1; {
	case call.Do == nodeapi.TakeStock:
		return s.stock(call.Digests), nil
	case call.Do == nodeapi.UploadLayer && one:
		return nil, s.upload(call.Digests[0], call.Offset, body)
	case call.Do == nodeapi.UnpackLayer && one:
		return nil, s.unpackUpload(ctx, call.Digests[0])
	case call.Do == nodeapi.InstallImage:
		image, err := s.install(ctx, "", call.Name, call.Config)
		return image.Size, err
	case call.Do == nodeapi.RetainImages:
		return nil, s.retain(call.Tags)
	case call.Do == nodeapi.RemoveImage:
		return nil, s.Remove(call.Name)
	case call.Do == nodeapi.FindImage:
		images, err := s.List()
		if i := indexOf(images, call.Name); i >= 0 {
			return images[i].ID, nil
		}
		return "", err
	case call.Do == nodeapi.ListImages:
		images, err := s.List()
		var rows []imageapi.Row
		for _, image := range images {
			rows = append(rows, image.Rows()...)
		}
		return rows, err
	}
	return nil, fmt.Errorf("its version of Wherry cannot %.40q: upgrade it", call.Do)
}

func asStatus(err error) error {
	status := metav1.Status{Status: metav1.StatusFailure, Message: err.Error()}
	switch {
	case errors.As(err, new(*apierrors.StatusError)), errors.Is(err, nodeapi.ErrCutOff), errors.Is(err, context.Canceled):
		// Another node or a server has failed, and may be back soon.
		status.Code = http.StatusServiceUnavailable
	case errors.Is(err, errNoRoom), errors.Is(err, unix.ENOSPC):
		status.Code = http.StatusInsufficientStorage
	case errors.Is(err, errOffset):
		status.Code = http.StatusConflict
	case errors.Is(err, errNoImage):
		status.Code = http.StatusNotFound
	case errors.Is(err, errTooLarge):
		status.Code = http.StatusRequestEntityTooLarge
	default:
		status.Code = http.StatusUnprocessableEntity
	}
	return &apierrors.StatusError{ErrStatus: status}
}

func (s *Store) stock(digests []string) nodeapi.Stock {
	stock := nodeapi.Stock{Whole: map[string]int64{}, Begun: map[string]int64{}}
	for _, digest := range digests {
		if info, err := os.Stat(s.original(digest, configFile)); err == nil {
			stock.Whole[digest] = info.Size()
		} else if size, ok := s.tarSize(digest); ok {
			stock.Whole[digest] = size
		} else if info, err := os.Stat(s.uploadPath(digest)); err == nil {
			stock.Begun[digest] = info.Size()
		}
	}
	return stock
}

// send returns a configuration or a layer's tar, gzipped. The stream breaks off if the layer is removed meanwhile.
func (s *Store) send(digest string) (io.ReadCloser, error) {
	write := func(w io.Writer) error { return s.writeTar(w, digest) }
	if config, err := os.ReadFile(s.original(digest, configFile)); err == nil {
		write = func(w io.Writer) error { _, err := w.Write(config); return err }
	} else if _, ok := s.tarSize(digest); !ok {
		return nil, asStatus(fmt.Errorf("%w with %.12s", errNoImage, digest))
	}
	return piped(func(w io.Writer) error {
		packer, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
		if err := write(packer); err != nil {
			return err
		}
		return packer.Close()
	}), nil
}
