package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var include = regexp.MustCompile(`(?m)^#include "(.+)"`)

func manifestPath(root string) string { return filepath.Join(root, "built", "manifest.txt") }

// entry returns an image's line of the manifest: its name, the hash of its flags and sources, and its own hash.
func (im image) entry(root string) (string, error) {
	inputs := fmt.Append(nil, im.arguments())
	for files, i := im.roots(), 0; i < len(files); i++ {
		text, err := os.ReadFile(filepath.Join(root, "src", files[i]))
		if err != nil {
			return "", err
		}
		inputs = append(inputs, text...)
		for _, match := range include.FindAllStringSubmatch(string(text), -1) {
			if !slices.Contains(files, match[1]) {
				files = append(files, match[1])
			}
		}
	}
	built, err := os.ReadFile(im.path(root))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	return fmt.Sprintf("%s %x %x\n", im.name(), sha256.Sum256(inputs), sha256.Sum256(built)), nil
}

// stale returns the images that the manifest does not vouch for.
func stale(root string) ([]image, error) {
	manifest, err := os.ReadFile(manifestPath(root))
	if err != nil {
		return nil, err
	}
	var outdated []image
	for _, im := range images(root) {
		entry, err := im.entry(root)
		if err != nil {
			return nil, err
		}
		if !strings.Contains(string(manifest), entry) {
			outdated = append(outdated, im)
		}
	}
	return outdated, nil
}

// current reports the images that are stale.
func current(root string) error {
	outdated, err := stale(root)
	for _, im := range outdated {
		err = errors.Join(err, fmt.Errorf("%s is stale: run go generate ./kernels", im.name()))
	}
	return err
}

// writeManifest vouches for every image but those that were left stale.
func writeManifest(root string, left []image) error {
	var manifest []byte
	for _, im := range images(root) {
		entry, err := im.entry(root)
		if err != nil {
			return err
		}
		if !slices.Contains(left, im) {
			manifest = append(manifest, entry...)
		}
	}
	return os.WriteFile(manifestPath(root), manifest, 0o644)
}
