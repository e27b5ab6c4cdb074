# Compiles each variant of the source once, since the tests build the same few many times.
set -e
while [ -e /tmp/hold ]; do
    touch /tmp/holding
    sleep 0.1
done
cache=/tmp/built-$(cat ./*/*.[ch] | sha256sum | cut -c1-16)
if [ ! -d "$cache" ]; then
    make -C "/lib/modules/$1/build" M="$PWD" modules
    mkdir "$cache"
    cp ./*.ko "$cache"
fi
cp "$cache"/*.ko .
