import org.apache.rocketmq.client.producer.DefaultMQProducer;

/** Given an address, a topic and a body, prints how the send went. mqadmin would allow a cold JVM only 3 s for it. */
public class SendOne extends Steps {
    public static void main(String[] arguments) {
        DefaultMQProducer producer = new DefaultMQProducer("loners");
        producer.setNamesrvAddr(arguments[0]);
        producer.setMqClientApiTimeout(PATIENCE_MS);
        producer.setSendMsgTimeout(PATIENCE_MS);
        try {
            producer.start();
            System.out.println(producer.send(message(arguments[1], arguments[2])).getSendStatus());
        } catch (Exception fault) {
            fault.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }
}
