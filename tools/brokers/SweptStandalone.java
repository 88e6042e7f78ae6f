import java.util.Arrays;
import org.apache.pulsar.PulsarStandaloneStarter;
import org.apache.pulsar.metadata.api.MetadataStoreConfig;
import org.apache.pulsar.metadata.api.MetadataStoreFactory;

/**
 * Standalone Pulsar, started once the locks of a killed run are gone. The first argument is the metadata's URL.
 *
 * Left to itself, Pulsar deletes the bookie's old lock as it takes the new one, and may hear of that deletion only
 * afterwards. It then checks the lock, takes it for another (a BookieServiceInfo has no equals), deletes it, hears of
 * that, and so on for ever, while new ledgers fail for want of a bookie.
 */
public class SweptStandalone {
    public static void main(String[] arguments) throws Exception {
        try (var metadata = MetadataStoreFactory.create(arguments[0], MetadataStoreConfig.builder().build())) {
            // On RocksDB this passes every key, and deletes the ephemeral ones of earlier runs.
            metadata.getChildren("/").get();
        }
        PulsarStandaloneStarter.main(Arrays.copyOfRange(arguments, 1, arguments.length));
    }
}
